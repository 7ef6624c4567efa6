"""Examples to train heads on: with random rows, for what stores and schedules them, or from a model."""

import numpy as np

from draftmesh.services.worker.runners.batch import Batch, pages_for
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


def answers_of(runner, count, length=40, seed=0):
    """Examples of a model's greedy answers to random prompts, made without the engine or its recorder."""
    rng, pages = np.random.default_rng(seed), pages_for(length + 3)
    prompts = rng.integers(runner.vocab_size, size=(count, 3)).tolist()
    examples = []
    for first in range(0, count, 8):
        texts, rows = [list(prompt) for prompt in prompts[first : first + 8]], []
        for cached in (0, *range(3, length + 2)):
            batch = Batch(pages)
            for slot, text in enumerate(texts):
                batch.add(range(slot * pages, (slot + 1) * pages), cached, text[cached:], outputs=1, state=slot)
            output = runner.run(batch)
            logprobs = output.logits - np.logaddexp.reduce(output.logits, axis=1, keepdims=True)
            top = np.argsort(-logprobs)[:, :TOP_TOKENS].astype(np.int32)
            states = np.stack([output.hidden(batch.output_rows, layer) for layer in runner.head_layers], axis=1)
            rows.append((normalized(states), top, np.take_along_axis(logprobs, top, 1)))
            for text, token in zip(texts, top[:, 0].tolist(), strict=True):
                text.append(token)
        states, top_ids, top_logprobs = (np.stack(part, axis=1) for part in zip(*rows, strict=True))
        examples += [
            Example(
                tokens=np.array(text[2:-1], np.int32),
                parents=np.arange(-1, length - 1, dtype=np.int32),
                accepted=np.ones(length, bool),
                states=states[slot],
                top_ids=top_ids[slot],
                top_logprobs=top_logprobs[slot],
                prompt_ids=np.array(text[:2], np.int32),
            )
            for slot, text in enumerate(texts)
        ]
    return examples
