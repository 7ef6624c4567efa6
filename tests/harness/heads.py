"""Valid head files with random weights, for tests in which a head's guesses are not the point."""

import numpy as np

from draftmesh.services.worker.runners.cpu.head import stored_matrix
from draftmesh.shared.head_arrays import BLOCK_BYTES
from draftmesh.shared.head_file import HeadFile, HeadRecord, write_head
from draftmesh.shared.model_signature import ModelSignature
from tests.harness.corpora import FINGERPRINT


def random_signature(seed=0, **fields):
    rng = np.random.default_rng(seed)
    samples = {name: rng.normal(1, 0.2, 64).astype("<f2").tobytes() for name in ("norms", "matrices")}
    sizes = {"hidden_size": 64, "layers": 2, "vocab_size": 100}
    return ModelSignature(**{"tokenizer_fingerprint": FINGERPRINT, "rounding": 0.002} | sizes | samples | fields)


SIGNATURE = random_signature()
HIDDEN_LAYERS = (1, -1)


def head_arrays(signature, seed=0, *, layers=2, tokens=40, width=32, inner=64, blocks=2):
    rng, hidden = np.random.default_rng(seed), signature.hidden_size
    shapes = {
        "embedding": (tokens + 1, width),
        "from_model": (width, layers * hidden),
        "from_parent": (width, width),
        "gate": (blocks, inner, width),
        "up": (blocks, inner, width),
        "down": (blocks, width, inner),
        "output": (tokens + layers, width),
        "lens": (tokens, hidden),
    }
    return {name: stored_matrix(rng.normal(0, shape[-1] ** -0.5, shape)) for name, shape in shapes.items()} | {
        "token_ids": rng.permutation(signature.vocab_size)[:tokens].astype(np.int32),
        "mean": rng.normal(0, 0.3, (layers, hidden)).astype(np.float16),
        "scale": rng.uniform(0.5, 2, (layers, hidden)).astype(np.float16),
        "output_bias": rng.normal(0, 0.5, tokens + layers).astype(np.float16),
    }


def with_every_scale(arrays, value):
    """The arrays with `value` as each float, and as the scale of each block."""
    changed = {name: array.copy() for name, array in arrays.items()}
    for array in changed.values():
        if array.dtype == np.uint8:
            array.reshape(-1, BLOCK_BYTES).view("<f2")[:, 0] = value
        elif array.dtype == np.float16:
            array[:] = value
    return changed


def random_head(signature=SIGNATURE, *, seed=0, **fields):
    fields = {"hidden_layers": HIDDEN_LAYERS, "training_tokens": 1000, "hit_rate": 0.5} | fields
    arrays = head_arrays(signature, seed, layers=len(fields["hidden_layers"]))
    return HeadFile(HeadRecord(model=signature, **fields), arrays)


def head_path(folder, signature=SIGNATURE, name="head", **fields):
    write_head(folder / name, random_head(signature, **fields))
    return folder / name


async def publish_head(heads, path, **options):
    """Replaces whichever head the tenant has now."""
    state = await heads.list()
    return await heads.publish(path, generation=state.generation, replaces=state.own and state.own.version, **options)
