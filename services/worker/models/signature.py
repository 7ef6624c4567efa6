"""Reading a model's signature from its files.

The places that are sampled belong to the format of a head's file: with others, no stored head would fit its model.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.weights import open_weights
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files.architecture.specs import AttentionSpec
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_signature import ModelSignature

_NORMS, _NORM_WEIGHTS = 16, 64
_MATRICES, _ROWS, _COLUMNS = 4, 8, 16
_BFLOAT16_ROUNDING = 0.002
_FLOAT16_MAX = 65504


def model_signature(files: ModelFiles) -> ModelSignature:
    """Raises `UnsupportedModelError` for a family that the fast path does not have."""
    config = read_config(files.config)
    load = Loader.for_reading(config, open_weights(files))
    hidden, mixers = config.hidden_size, config.mixers()
    norms = [
        load.norm_values(f"model.layers.{layer}.input_layernorm")[_spread(hidden, _NORM_WEIGHTS)]
        for layer in _spread(len(mixers), _NORMS)
    ]
    attending = [(layer, spec) for layer, spec in enumerate(mixers) if isinstance(spec, AttentionSpec)]
    # Of all matrices, only the attention's output is never fused, permuted or split into experts.
    matrices = [
        load.read(
            f"model.layers.{layer}.self_attn.o_proj.weight", hidden, config.num_attention_heads * spec.head_dim
        ).take(_spread(hidden, _ROWS))
        for layer, spec in (attending[place] for place in _spread(len(attending), _MATRICES))
    ]
    return ModelSignature(
        tokenizer_fingerprint=files.tokenizer_fingerprint,
        hidden_size=hidden,
        layers=len(mixers),
        vocab_size=config.vocab_size,
        norms=_packed(norms),
        matrices=_packed([rows.values()[:, _spread(rows.shape[1], _COLUMNS)] for rows in matrices] or norms),
        rounding=max(map(_typical_rounding, matrices), default=_BFLOAT16_ROUNDING),
    )


def _spread(size: int, count: int) -> NDArray[np.intp]:
    """The middles of `count` equal parts of `range(size)`, or all of it if it is shorter."""
    count = min(size, count)
    return (2 * np.arange(count) + 1) * size // (2 * count or 1)


def _packed(parts: list[NDArray[Any]]) -> bytes:
    values = np.nan_to_num(np.concatenate([part.astype(np.float32).ravel() for part in parts]))
    return bytes(values.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype("<f2"))


def _typical_rounding(weight: Weight) -> float:
    """Each further bit for a weight halves the error, from about 9% at the 4.5 bits of Q4_0."""
    bits = 8 * weight.blocks.nbytes / (weight.shape[0] * weight.shape[1])
    return min(1.0, max(_BFLOAT16_ROUNDING, float(2 ** (1 - bits))))
