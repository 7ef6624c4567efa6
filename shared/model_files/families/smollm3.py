"""SmolLM3: every fourth layer has no RoPE."""

from typing import ClassVar

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import AttentionSpec
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.settings import Positive


class SmolLm3Config(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"rope_theta": 2e6}

    tie_word_embeddings: bool = True
    attention_bias: bool = False
    no_rope_layers: list[int] | None = None
    """Despite the key's name, an entry is 1 for a layer that has RoPE."""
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


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    """The usual RoPE pattern is left out of the configuration, because adding it would change `weights_id`."""
    pattern = keys.get("attention.rope_pattern", list[bool]) or []
    is_usual = all(has_rope == bool((layer + 1) % 4) for layer, has_rope in enumerate(pattern))
    return {} if is_usual else {"no_rope_layers": list(map(int, pattern))}


FAMILY = Family(
    configs={"smollm3": SmolLm3Config},
    gguf={"smollm3": GgufArchitecture(model_type="smollm3", own_keys=_gguf_keys, has_paired_rows=True)},
)
