"""Llama 2 and 3, and SmolLM2."""

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.family import Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import AttentionSpec


class LlamaConfig(DecoderConfig, kw_only=True):
    attention_bias: bool = False

    def mixer(self, layer: int) -> AttentionSpec:
        return self.attention(has_qkv_bias=self.attention_bias, has_output_bias=self.attention_bias)


FAMILY = Family(
    configs={"llama": LlamaConfig}, gguf={"llama": GgufArchitecture(model_type="llama", has_paired_rows=True)}
)
