"""EAGLE-3 heads: one Llama layer, which reads a token and the served model's hidden states at several depths."""

import re
from typing import Annotated, Any, Literal

import msgspec

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import GELU, SILU, Activation, AttentionSpec
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.settings import Positive

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_MOST_TARGET_LAYERS = 16
_STORED_LAYER = re.compile(r"^(midlayer|layers\.0)\.")


class Eagle3Config(DecoderConfig, kw_only=True):
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"  # type: ignore[assignment]
    attention_bias: bool = False
    has_head_norms: bool = False
    sliding_window: Positive | None = None
    draft_vocab_size: Positive
    """How many tokens the head scores. The tensor `d2t` says which."""
    target_hidden_size: Positive
    target_layers: Annotated[tuple[int, ...], msgspec.Meta(max_length=_MOST_TARGET_LAYERS)] = ()
    """The layers of the served model whose inputs the head reads. If there are none, `layers_of` chooses them."""
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False
    """One norm covers the target layers' states together."""
    fc_norm: bool = False
    """Each target layer's state has a norm of its own."""
    norm_before_residual: bool = False
    """The layer adds its results to the normed hidden state, and not to the one that it was given."""
    norm_output: bool = False
    """The next guess reads the head's state after its final norm, and not before."""

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """vLLM's speculators keep the layer's keys apart, and SpecForge and NVIDIA keep the head's keys apart."""
        layer, options = fields.get("transformer_layer_config") or {}, fields.get("eagle_config") or {}
        # An id under `eagle_config` names a layer's output, as SGLang reads it. vLLM's ids name a layer's input.
        layers = fields.get(_LAYER_IDS) or [index + 1 for index in options.get(_LAYER_IDS) or ()]
        fields = options | fields | layer
        return super().normalize(fields) | {
            "target_layers": sorted(layers),
            "target_hidden_size": fields.get("target_hidden_size") or fields.get("hidden_size"),
            "draft_vocab_size": fields.get("draft_vocab_size") or fields.get("vocab_size"),
            # Other trainers build a Llama's layer, whichever model_type they copy from the served model.
            "has_head_norms": layer.get("model_type") == "qwen3",
            "sliding_window": fields.get("sliding_window") or None,
        }

    def __post_init__(self) -> None:
        if self.num_hidden_layers != 1:
            raise ValueError(f"it has {self.num_hidden_layers} layers, and only heads of one are implemented")
        if not self.use_aux_hidden_state:
            raise ValueError("a head without use_aux_hidden_state is not implemented")
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("norm_before_fc and fc_norm exclude each other")
        super().__post_init__()

    def mixer(self, layer: int) -> AttentionSpec:
        return self.attention(
            window=None if self.is_full(layer, 1) else self.sliding_window,
            has_qkv_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
            has_head_norms=self.has_head_norms,
        )

    def activation(self) -> Activation:
        return SILU if self.hidden_act == "silu" else GELU

    def layers_of(self, served: DecoderConfig) -> tuple[int, ...]:
        """Returns the target layers. Unless the head names them, they are those that the EAGLE authors chose."""
        count = served.num_hidden_layers
        return self.target_layers or (2, count // 2, count - 3)


def standard_name(stored: str) -> str:
    """Returns the name that a Llama has for a tensor in a head's safetensors. Each trainer has names of its own."""
    name = _STORED_LAYER.sub("layers.0.", stored.removeprefix("model."))
    return f"model.{name}" if name.startswith(("layers.", "norm.", "embed_tokens.")) else name


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    token_map = keys.tensors.get("d2t")
    return {
        _LAYER_IDS: keys.get("target_layers", list[int]),
        "target_hidden_size": keys.size("target_hidden_size"),
        "draft_vocab_size": token_map.shape[0] if token_map else None,
        "norm_before_fc": keys.get("norm_before_fc", bool) or False,
        "norm_before_residual": keys.get("norm_before_residual", bool) or False,
    }


FAMILY = Family(
    configs={},
    gguf={
        "eagle3": GgufArchitecture(
            model_type="eagle3",
            own_keys=_gguf_keys,
            is_head=True,
            has_paired_rows=True,
            convention=Convention(token_map_offsets=False),
        )
    },
)
