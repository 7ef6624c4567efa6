"""gpt-oss: attention sinks, short windows, and experts with biases and a clamped activation."""

from typing import ClassVar, Literal

import msgspec

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture, Metadata, OllamaQuirks
from draftmesh.shared.model_files.architecture.specs import Activation, AttentionSpec, ExpertsSpec
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys, sliding_windows
from draftmesh.shared.settings import Positive

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _Mxfp4(msgspec.Struct):
    quant_method: Literal["mxfp4"]


class GptOssConfig(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"head_dim": 64, "rope_theta": 150000.0, "rope_parameters": _YARN}
    convention: ClassVar = Convention(renamed={"mlp.gate.": "mlp.router."}, interleaved_experts=True)

    quantization_config: _Mxfp4 | None = None  # type: ignore[assignment]
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Positive | None = 128
    num_local_experts: Positive = 128
    num_experts_per_tok: Positive = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def mixer(self, layer: int) -> AttentionSpec:
        window, bias = None if self.is_full(layer, 2) else self.sliding_window, self.attention_bias
        return self.attention(window=window, has_sinks=True, has_qkv_bias=bias, has_output_bias=bias)

    def experts(self, layer: int) -> ExpertsSpec:
        return ExpertsSpec(
            count=self.num_local_experts,
            active=self.num_experts_per_tok,
            intermediate_size=self.intermediate_size,
            has_bias=True,
        )

    def activation(self) -> Activation:
        return Activation("clamped_silu", self.swiglu_alpha, self.swiglu_limit)


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    """Older GGUFs do not say that gpt-oss's YaRN is not truncated, so that is the default."""
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    return sliding_windows(keys, config, 2) | {"rope_scaling": scaling | {"truncate": bool(scaling.get("truncate"))}}


def _repair_ollama(metadata: Metadata, header: GgufHeader) -> None:
    if header.metadata["general.architecture"] == _OLLAMA.architecture:
        metadata["tokenizer.ggml.pre"] = "gpt-4o"
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")


_OLLAMA: OllamaQuirks = OllamaQuirks(
    architecture="gptoss",
    renamed_tensors={
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
    },
    repair=_repair_ollama,
)
FAMILY = Family(
    configs={"gpt_oss": GptOssConfig},
    gguf={"gpt-oss": GgufArchitecture(model_type="gpt_oss", own_keys=_gguf_keys, has_experts=True, ollama=_OLLAMA)},
)
