"""gpt-oss: attention sinks, short windows, and experts with biases and a clamped activation."""

from typing import ClassVar, Literal

import msgspec

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.specs import (
    Activation,
    AttentionSpec,
    ExpertsSpec,
)
from draftmesh.shared.settings import Positive

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _Mxfp4(msgspec.Struct):
    quant_method: Literal["mxfp4"]


class GptOssConfig(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"head_dim": 64, "rope_theta": 150000.0, "rope_parameters": _YARN}
    renamed: ClassVar = {"mlp.gate.": "mlp.router."}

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
            is_interleaved=True,
        )

    def activation(self) -> Activation:
        return Activation("clamped_silu", self.swiglu_alpha, self.swiglu_limit)
