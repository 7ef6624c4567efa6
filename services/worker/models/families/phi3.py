"""Phi-3 and Phi-4: fused projections, partial RoPE and longrope."""

from typing import ClassVar

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.specs import (
    AttentionSpec,
)
from draftmesh.shared.settings import Positive


class Phi3Config(DecoderConfig, kw_only=True):
    allows_partial_rope: ClassVar[bool] = True

    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope.rope_type not in ("default", "longrope"):  # In this family, transformers reads "yarn" as longrope.
            raise ValueError(f"the rope_type {self.rope.rope_type} is not implemented")

    def mixer(self, layer: int) -> AttentionSpec:
        return self.attention(window=self.sliding_window)
