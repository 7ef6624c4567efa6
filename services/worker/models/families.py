"""Finding the family that can run a model on the fast path."""

from typing import Any

import msgspec

from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.families import CONFIGS, TEXT_MODELS


def read_config(config: dict[str, Any]) -> DecoderConfig:
    """Parses config.json with its family's class, or raises `UnsupportedModelError`."""
    fields = config
    if text_type := TEXT_MODELS.get(str(config.get("model_type"))):
        fields = {"model_type": text_type} | (config.get("text_config") or {})
        is_tied = config.get("tie_word_embeddings", fields.get("tie_word_embeddings", True))
        fields |= {"tie_word_embeddings": is_tied, "quantization_config": config.get("quantization_config")}
    if not (family := CONFIGS.get(model_type := str(fields.get("model_type")))):
        raise UnsupportedModelError(f"The fast path does not have the model_type {model_type!r}.")
    try:
        return msgspec.convert(family.normalize(fields), family)
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError) as error:
        raise UnsupportedModelError(f"The fast path cannot run this model's configuration: {error}.") from None
