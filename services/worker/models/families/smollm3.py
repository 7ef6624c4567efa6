"""SmolLM3: every fourth layer has no RoPE."""

from typing import ClassVar

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.specs import (
    AttentionSpec,
)
from draftmesh.shared.settings import Positive


class SmolLm3Config(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"rope_theta": 2e6}

    tie_word_embeddings: bool = True
    attention_bias: bool = False
    no_rope_layers: list[int] | None = None
    """Despite its name, 1 for a layer that has RoPE."""
    no_rope_layer_interval: Positive = 4
    sliding_window: Positive | None = None
    use_sliding_window: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must name every layer")

    def mixer(self, layer: int) -> AttentionSpec:
        has_rope = bool(
            self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        )
        slides = (
            self.layer_types[layer] == "sliding_attention"
            if self.layer_types
            else self.use_sliding_window and not has_rope
        )
        bias = self.attention_bias
        return self.attention(
            window=self.sliding_window if slides else None,
            rope=self.rope if has_rope else None,
            has_qkv_bias=bias,
            has_output_bias=bias,
        )
