"""What the CUDA kernels implement. Anything that is not listed here is refused, including features added later."""

from dataclasses import fields
from typing import Any

from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import SILU, AttentionSpec, Multipliers

_SUPPORTED_FIELDS: dict[type, set[str]] = {
    AttentionSpec: {
        "kv_heads",
        "head_dim",
        "rope",
        "window",
        "scale",
        "has_qkv_bias",
        "has_output_bias",
        "has_head_norms",
    },
    Multipliers: set(),
}
"""For each supported kind of spec, the fields that may have any value. Its other fields must have their defaults."""
_SUPPORTED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def require_supported(config: DecoderConfig) -> None:
    """Raises `UnsupportedModelError`, naming the feature, unless the kernels implement everything in `config`."""
    layers = range(config.num_hidden_layers)
    for spec in (*config.mixers(), *map(config.experts, layers), config.sandwich(), config.multipliers()):
        if spec is not None:
            _require_fields(spec)
        if isinstance(spec, AttentionSpec):
            if (spec.kv_heads, spec.head_dim) != (config.num_key_value_heads, config.head_dim):
                raise _unsupported("layers whose heads differ in number or size")
            if spec.rope and spec.rope.rope_type not in _SUPPORTED_ROPE_TYPES:
                raise _unsupported(f"the rope_type {spec.rope.rope_type}")
    if config.activation() != SILU:
        raise _unsupported(f"the activation {config.activation().kind}")


def _require_fields(spec: Any) -> None:
    name = type(spec).__name__.removesuffix("Spec")
    kind = next((kind for kind in _SUPPORTED_FIELDS if isinstance(spec, kind)), None)
    if kind is None:
        raise _unsupported(f"{name} layers")
    for field in fields(spec):
        if field.name not in _SUPPORTED_FIELDS[kind] and (value := getattr(spec, field.name)) != field.default:
            raise _unsupported(f"{name} with {field.name}={value}")


def _unsupported(feature: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"The CUDA kernels do not implement {feature}.")
