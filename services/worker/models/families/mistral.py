"""Mistral, and Mistral 3 with its scaling of queries by position."""

from typing import ClassVar

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.specs import (
    AttentionSpec,
)
from draftmesh.shared.settings import Positive


class MistralConfig(DecoderConfig, kw_only=True):
    sliding_window: Positive | None = 4096

    def mixer(self, layer: int) -> AttentionSpec:
        slides = not self.layer_types or self.layer_types[layer] == "sliding_attention"
        return self.attention(window=self.sliding_window if slides else None)


class Ministral3Config(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"head_dim": 128}

    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None

    def mixer(self, layer: int) -> AttentionSpec:
        return self.attention(window=self.sliding_window, temperature_beta=self.rope.llama_4_scaling_beta)
