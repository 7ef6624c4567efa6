"""Phi-3 and Phi-4: fused projections, partial RoPE and longrope."""

from typing import ClassVar

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import AttentionSpec
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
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


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    return {"sliding_window": keys.get("attention.sliding_window", int) or None}


FAMILY = Family(
    configs={"phi3": Phi3Config},
    gguf={"phi3": GgufArchitecture(model_type="phi3", own_keys=_gguf_keys, has_fused_mlp=True)},
)
