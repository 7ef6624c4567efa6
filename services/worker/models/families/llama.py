"""Llama 2 and 3, and SmolLM2."""

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.specs import (
    AttentionSpec,
)


class LlamaConfig(DecoderConfig, kw_only=True):
    attention_bias: bool = False

    def mixer(self, layer: int) -> AttentionSpec:
        return self.attention(has_qkv_bias=self.attention_bias, has_output_bias=self.attention_bias)
