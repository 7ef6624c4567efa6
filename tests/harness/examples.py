"""Examples with random rows, for the tests of what stores and schedules them."""

import numpy as np

from draftmesh.services.worker.training.examples import TOP_TOKENS, Example, normalized

ARRAYS = ("tokens", "parents", "accepted", "states", "top_ids", "top_logprobs", "prompt_ids")


def random_example(seed, path_rows=10, rejected_rows=10, hidden_size=24):
    rng, rows = np.random.default_rng(seed), path_rows + rejected_rows
    parents = [*range(-1, path_rows - 1), *(rng.integers(row) for row in range(path_rows, rows))]
    return Example(
        tokens=rng.integers(100, size=rows, dtype=np.int32),
        parents=np.array(parents, np.int32),
        accepted=np.arange(rows) < path_rows,
        states=normalized(rng.standard_normal((rows, 2, hidden_size), np.float32)),
        top_ids=rng.integers(100, size=(rows, TOP_TOKENS), dtype=np.int32),
        top_logprobs=-rng.random((rows, TOP_TOKENS), np.float32),
        prompt_ids=rng.integers(100, size=seed % 5, dtype=np.int32),
        id=seed,
        held_out=seed % 3 == 0,
    )


def contents(example):
    return example.id, example.held_out, [getattr(example, name).tolist() for name in ARRAYS]
