"""The model families of the fast path, by the `model_type` in config.json."""

from typing import Any

import msgspec

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.models.families import (
    gemma,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)

FAMILIES: dict[str, type[DecoderConfig]] = {
    "gemma3_text": gemma.Gemma3Config,
    "gemma4_text": gemma.Gemma4Config,
    "gemma4_unified_text": gemma.Gemma4UnifiedConfig,
    "gpt_oss": gpt_oss.GptOssConfig,
    "granite": granite.GraniteConfig,
    "granitemoe": granite.GraniteMoeConfig,
    "lfm2": lfm2.Lfm2Config,
    "llama": llama.LlamaConfig,
    "ministral3": mistral.Ministral3Config,
    "mistral": mistral.MistralConfig,
    "phi3": phi3.Phi3Config,
    "qwen2": qwen.Qwen2Config,
    "qwen3": qwen.Qwen3Config,
    "qwen3_5_moe_text": qwen3_5.Qwen35MoeConfig,
    "qwen3_5_text": qwen3_5.Qwen35Config,
    "qwen3_moe": qwen.Qwen3MoeConfig,
    "smollm3": smollm3.SmolLm3Config,
}
_TEXT_MODELS = {
    "mistral3": "mistral",
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")},
}
"""Multimodal models, which serve their text model, and its type unless it names another."""


def read_config(config: dict[str, Any]) -> DecoderConfig:
    fields = config
    if text_type := _TEXT_MODELS.get(str(config.get("model_type"))):
        fields = {"model_type": text_type} | (config.get("text_config") or {})
        is_tied = config.get("tie_word_embeddings", fields.get("tie_word_embeddings", True))
        fields |= {"tie_word_embeddings": is_tied, "quantization_config": config.get("quantization_config")}
    if not (family := FAMILIES.get(model_type := str(fields.get("model_type")))):
        raise UnsupportedModelError(f"The fast path does not have the model_type {model_type!r}.")
    try:
        return msgspec.convert(family.normalize(fields), family)
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError) as error:
        raise UnsupportedModelError(f"The fast path cannot run this model's configuration: {error}.") from None
