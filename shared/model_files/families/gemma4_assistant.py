"""Gemma 4's assistant: a few narrow layers without keys and values, which query those of the served model."""

from dataclasses import replace
from typing import Any, ClassVar

from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import AttentionSpec, Multipliers
from draftmesh.shared.model_files.families.gemma import Gemma4Config, Gemma4UnifiedConfig, gemma4_gguf_keys
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.settings import Positive


class Gemma4AssistantConfig(Gemma4Config, kw_only=True):
    defaults: ClassVar = Gemma4Config.defaults | {"hidden_size_per_layer_input": 0}

    backbone_hidden_size: Positive = 1536
    """The hidden size of the served model."""
    use_ordered_embeddings: bool = False
    """The tokens come in equal clusters, and only those of the clusters with the best centroids are scored."""
    num_centroids: Positive = 2048
    centroid_intermediate_top_k: Positive = 32
    served_layers: tuple[int, int] = (0, 0)
    """The served model's sliding layer and its full layer, whose keys and values the assistant reads."""

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        is_unified = fields.get("model_type") == "gemma4_unified_assistant"
        defaults = Gemma4UnifiedConfig.defaults | {"backbone_hidden_size": 3840} if is_unified else {}
        fields = defaults | fields | (fields.get("text_config") or {})
        return super().normalize(fields | {"num_kv_shared_layers": 0})

    def __post_init__(self) -> None:
        if self.hidden_size_per_layer_input or self.enable_moe_block:
            raise ValueError("an assistant has neither per-layer embeddings nor experts")
        if self.use_ordered_embeddings and (
            self.vocab_size % self.num_centroids or self.centroid_intermediate_top_k > self.num_centroids
        ):
            raise ValueError(
                f"it cannot choose {self.centroid_intermediate_top_k} of {self.num_centroids} equal clusters "
                f"of {self.vocab_size} tokens"
            )
        super().__post_init__()

    def mixer(self, layer: int) -> AttentionSpec:
        spec, (sliding, full) = super().mixer(layer), self.served_layers
        if spec.window is None:
            return replace(spec, reads_layer=full)
        # The window includes the query's own token, for which the served model has no key yet.
        return replace(spec, reads_layer=sliding, window=max(1, spec.window - 1))

    def multipliers(self) -> Multipliers:
        return Multipliers(embedding=self.backbone_hidden_size**0.5)


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    """llama.cpp's converter now leaves the centroids out. Files that have them do not say how many to choose."""
    own = gemma4_gguf_keys(keys, config) | {"backbone_hidden_size": keys.size("embedding_length_out")}
    if not (centroids := keys.tensors.get("masked_embd_centroids.weight")):
        return own
    count = centroids.shape[0]
    return own | {"use_ordered_embeddings": True, "num_centroids": count, "centroid_intermediate_top_k": min(32, count)}


FAMILY = Family(
    configs={},
    gguf={
        "gemma4-assistant": GgufArchitecture(
            model_type="gemma4_assistant", own_keys=_gguf_keys, is_head=True, has_unequal_layers=True
        )
    },
)
