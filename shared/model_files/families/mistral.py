"""Mistral, and Mistral 3 with its scaling of queries by position."""

from typing import ClassVar

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.family import Family, GgufArchitecture, Metadata, OllamaQuirks
from draftmesh.shared.model_files.architecture.specs import AttentionSpec
from draftmesh.shared.model_files.gguf_header import GgufHeader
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


def _repair_ollama(metadata: Metadata, header: GgufHeader) -> None:
    if metadata.get("tokenizer.ggml.pre") == "default":
        metadata["tokenizer.ggml.pre"] = "tekken"


_OLLAMA = OllamaQuirks(
    renamed_keys={
        "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
        "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
        "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
        "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
    },
    repair=_repair_ollama,
)
FAMILY = Family(
    configs={"mistral": MistralConfig, "ministral3": Ministral3Config},
    multimodal={"mistral3": "mistral"},
    gguf={"mistral3": GgufArchitecture(model_type="ministral3", has_paired_rows=True, ollama=_OLLAMA)},
)
