"""Gemma 3 and 4: sliding layers between the full ones, each kind with its own RoPE."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture, Metadata, OllamaQuirks
from draftmesh.shared.model_files.architecture.rope import Rope, rope_parameters
from draftmesh.shared.model_files.architecture.specs import (
    GELU,
    Activation,
    AttentionSpec,
    ExpertsSpec,
    Multipliers,
    SandwichSpec,
)
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys, sliding_windows
from draftmesh.shared.settings import Positive

_SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
_GEMMA3_27B_LAYERS = 62
# Ollama's files have no Jinja template. This one renders as its Go template, where a system message is a user's turn.
_GEMMA3_OLLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_GEMMA3_SIGNS = (
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_GEMMA3_SCALED_LAYERS = (34, 48, 62)  # These are the layer counts of the 4B, 12B and 27B models.
_GEMMA3_SCALED_CONTEXT = 131072


class _GemmaConfig(DecoderConfig, kw_only=True):
    local_rope: Rope
    sliding_window: Positive
    sliding_window_pattern: Positive = 6
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    final_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)] | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = cls.defaults | fields
        ropes = fields.get("rope_parameters") or cls.defaults.get("rope_parameters", {})
        full = (ropes.get("full_attention") or {}) | (fields.get("rope_scaling") or {})
        local = {"rope_theta": fields.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
        own = {
            "rope_parameters": full,
            "rope_scaling": None,
            "local_rope": rope_parameters(local),
            "hidden_act": "silu",
        }
        return super().normalize(fields | own)

    def activation(self) -> Activation:
        return GELU

    def multipliers(self) -> Multipliers:
        return Multipliers(embedding=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping or 0.0)

    def gemma_attention(self, layer: int, **features: Any) -> AttentionSpec:
        if not self.is_full(layer, self.sliding_window_pattern):
            features |= {"window": self.sliding_window, "rope": self.local_rope}
        bias = self.attention_bias
        return self.attention(has_head_norms=True, has_qkv_bias=bias, has_output_bias=bias, **features)


class Gemma3Config(_GemmaConfig, kw_only=True):
    defaults: ClassVar = _SIZES | {"vocab_size": 262208, "sliding_window": 4096, "rope_theta": 1e6}
    convention: ClassVar = Convention(norm_offset=1.0)

    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        self.is_causal &= not self.use_bidirectional_attention
        super().__post_init__()

    def mixer(self, layer: int) -> AttentionSpec:
        return self.gemma_attention(layer, scale=self.query_pre_attn_scalar**-0.5)

    def sandwich(self) -> SandwichSpec:
        return SandwichSpec()


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Positive | None = None
    num_key_value_heads: Positive | None = None


class Gemma4Config(_GemmaConfig, kw_only=True):
    defaults: ClassVar = _SIZES | {
        "sliding_window": 512,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
    }
    convention: ClassVar = Convention(renamed={"mlp.gate.": "router.proj.", "mlp.experts.": "experts."})

    per_layer_config: dict[str, _Heads] | None = None
    global_head_dim: Positive = 512
    num_global_key_value_heads: Positive | None = None
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0, multiple_of=32)] | None = 256
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: Positive | None = None
    top_k_experts: Positive | None = None
    moe_intermediate_size: Positive | None = None

    def is_full(self, layer: int, interval: int) -> bool:
        return layer == self.num_hidden_layers - 1 or super().is_full(layer, interval)

    def mixer(self, layer: int) -> AttentionSpec:
        is_full, heads = self.is_full(layer, self.sliding_window_pattern), _Heads()
        if self.per_layer_config is not None:
            heads = next((own for index, own in self.per_layer_config.items() if int(index) == layer), heads)
        elif is_full:
            heads = _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        source = None
        if self._shares_kv(layer):  # A shared layer reads the last layer of its own kind that has keys.
            own = range(self.num_hidden_layers - self.num_kv_shared_layers)
            if not (alike := [index for index in own if self.is_full(index, self.sliding_window_pattern) == is_full]):
                raise ValueError("num_kv_shared_layers leaves a layer without keys")
            source = alike[-1]
        return self.gemma_attention(
            layer,
            kv_heads=heads.num_key_value_heads or self.num_key_value_heads,
            head_dim=heads.head_dim or self.head_dim,
            scale=1.0,
            has_value_norm=True,
            values_are_keys=is_full and self.attention_k_eq_v,
            reads_layer=source,
        )

    def mlp_size(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self._shares_kv(layer) else 1)

    def experts(self, layer: int) -> ExpertsSpec | None:
        if not self.enable_moe_block:
            return None
        return ExpertsSpec(
            count=self.num_experts or 0,
            active=self.top_k_experts or 0,
            intermediate_size=self.moe_intermediate_size or 0,
        )

    def sandwich(self) -> SandwichSpec:
        return SandwichSpec(has_layer_scalars=True, per_layer_size=self.hidden_size_per_layer_input or 0)

    def _shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    defaults: ClassVar = Gemma4Config.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}


def _gemma_gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    ropes = {"sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 10000.0)}}
    own = {"rope_parameters": ropes, "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None}
    if not keys.raw("attention.sliding_window"):
        keys.raw("attention.sliding_window_pattern")  # Without a window, the pattern has no effect.
        return own | {"sliding_window": 1, "layer_types": ["full_attention"] * config["num_hidden_layers"]}
    return own | sliding_windows(keys, config, 6)


def _gemma3_gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    """A GGUF does not state the scale of the queries, so it is inferred from the model's size, as in llama.cpp."""
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _gemma_gguf_keys(keys, config) | {"query_pre_attn_scalar": scalar}


def gemma4_gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    own, layers = _gemma_gguf_keys(keys, config), config["num_hidden_layers"]
    full = [layer for layer, kind in enumerate(own["layer_types"]) if kind == "full_attention"]
    local_dim, kv_heads = keys.size("attention.key_length_swa"), keys.sizes("attention.head_count_kv", layers)
    if keys.size("attention.value_length_swa", local_dim) != local_dim:
        keys.refuse("keys and values of different sizes", "attention.value_length_swa")
    if keys.size("rope.dimension_count_swa", local_dim) != local_dim:
        keys.refuse("partial RoPE in its sliding layers", "rope.dimension_count_swa")
    return own | {
        "per_layer_config": {
            str(layer): {"head_dim": config["head_dim"] if layer in full else local_dim, "num_key_value_heads": count}
            for layer, count in enumerate(kv_heads)
        },
        "attention_k_eq_v": bool(full) and f"blk.{full[0]}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int) or 0,
        "use_double_wide_mlp": len(set(keys.sizes("feed_forward_length", layers))) > 1,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int) or 0,
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
    }


def _is_ollamas_gemma3(header: GgufHeader) -> bool:
    # llama.cpp's converter always writes these keys.
    always_written = {"gemma3.attention.layer_norm_rms_epsilon", "gemma3.rope.freq_base"}
    return any(key in header.metadata for key in _GEMMA3_SIGNS) or not always_written <= header.metadata.keys()


def _repair_ollama_gemma3(metadata: Metadata, header: GgufHeader) -> None:
    """Adds the values that Ollama had built into its own code, and so left out of its files."""
    if not _is_ollamas_gemma3(header):
        return
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("gemma3.rope.freq_base", 1e6)
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    context = header.get("gemma3.context_length", int) or 0
    if not 0 < (header.get("gemma3.attention.sliding_window", int) or 0) < context:
        return  # This is not one of Google's models, but another with their architecture.
    metadata.setdefault("tokenizer.chat_template", _GEMMA3_OLLAMA_TEMPLATE)
    if context >= _GEMMA3_SCALED_CONTEXT or metadata.get("gemma3.block_count") in _GEMMA3_SCALED_LAYERS:
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if metadata.get("gemma3.final_logit_softcapping") == 30:  # Early files carry Gemma 2's cap by mistake.
        del metadata["gemma3.final_logit_softcapping"]


def _repair_ollama_gemma4(metadata: Metadata, header: GgufHeader) -> None:
    if metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"


FAMILY = Family(
    configs={"gemma3_text": Gemma3Config, "gemma4_text": Gemma4Config, "gemma4_unified_text": Gemma4UnifiedConfig},
    multimodal={name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified")},
    gguf={
        "gemma3": GgufArchitecture(
            model_type="gemma3_text",
            own_keys=_gemma3_gguf_keys,
            ollama=OllamaQuirks(
                renamed_keys={
                    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
                    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
                },
                repair=_repair_ollama_gemma3,
            ),
        ),
        "gemma4": GgufArchitecture(
            model_type="gemma4_text",
            own_keys=gemma4_gguf_keys,
            has_experts=True,
            has_unequal_layers=True,
            ollama=OllamaQuirks(
                renamed_tensors={"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}, repair=_repair_ollama_gemma4
            ),
        ),
    },
)
