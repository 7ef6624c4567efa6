"""Judging a head on held-out examples, with the kernels and the drafter that would serve it."""

from array import array
from collections.abc import Sequence

import numpy as np

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.services.worker.draft.replay import Recording, replay
from draftmesh.services.worker.draft.speculator import Speculator
from draftmesh.services.worker.draft.trained_head import HeadProposer, TrainedHead
from draftmesh.services.worker.heads import HeadSet
from draftmesh.services.worker.training.examples import Example
from draftmesh.shared.wire import GenerateRequest, Sampling

_MOST_REPLAYED_TOKENS = 10_000


def hit_rate(head: TrainedHead, examples: Sequence[Example]) -> float:
    """How often the head's first guess is the model's likeliest token, along the accepted paths."""
    hits = guesses = 0
    for example in examples:
        if (rows := example.path_rows) > 1:
            tokens = head.embedding_rows(example.tokens[1:rows].tolist())
            outputs = head.runner.run_roots(example.states[: rows - 1].astype(np.float32), tokens)
            best = head.token_ids[[logits.argmax() for logits, _ in outputs]]
            hits, guesses = hits + int(np.count_nonzero(best == example.top_ids[1:rows, 0])), guesses + rows - 1
    return hits / guesses if guesses else 0.0


def tokens_per_step(
    head: TrainedHead | None, held_out: Sequence[Example], history: Sequence[Example], nodes: int = 5
) -> float:
    """Replays held-out answers with drafts of `nodes` nodes, after the answers of `history`.

    The drafter is not given the noise with which an answer was sampled, so a server does somewhat better.
    """
    drafter = Drafter()
    for example in history:
        _remember(drafter, example)
    proposers = [HeadProposer(head.hidden_layers, HeadSet(shared=head))] if head else []
    speculator, tokens, steps = Speculator(drafter, nodes, None, proposers), 0, 0
    for example in held_out:
        if (rows := example.path_rows) < 2 or tokens >= _MOST_REPLAYED_TOKENS:
            continue
        layers = enumerate(head.hidden_layers if head else ())
        hidden = {layer: example.states[:, place] for place, layer in layers}
        recording = Recording(example.tokens[1:rows].tolist(), hidden, example.top_ids, example.top_logprobs)
        prompt = [*example.prompt_ids.tolist(), int(example.tokens[0])]
        request = GenerateRequest(prompt_ids=prompt, max_tokens=rows, sampling=Sampling(temperature=0))
        tokens, steps = tokens + rows - 1, steps + len(replay(speculator, request, recording))
    return tokens / steps if steps else 1.0


def _remember(drafter: Drafter, example: Example) -> None:
    """Adds an answer to the history, and what the model ranked highest along it to the recycled tokens."""
    tokens = array("i", example.tokens[: example.path_rows].tolist())
    session = drafter.open(array("i", example.prompt_ids.tolist()) or tokens[:1])
    for row in range(len(tokens)):
        session.extend(tokens[row : row + 1])
        session.recycle([], [], example.top_logprobs[row : row + 1].data, example.top_ids[row : row + 1].data)
    session.close()
