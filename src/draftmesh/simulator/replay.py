"""What a drafter would have gained on recorded requests. The recorded output stands in for the model."""

import time
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftmesh.cython_ext.draft.drafter import Draft, Drafter
from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.cython_ext.draft.sources.corpus import Corpus


class Request(NamedTuple):
    prompt_ids: Sequence[int]
    output_ids: Sequence[int]


@dataclass
class Replay:
    requests: int = 0
    tokens: int = 0
    steps: int = 0
    drafting_ns: int = 0
    accepted: Counter[str] = field(default_factory=Counter)
    """The number of accepted tokens from each draft source."""

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps

    @property
    def draft_us(self) -> float:
        """The mean time of one step's draft and update."""
        return self.drafting_ns / self.steps / 1000


def replay(requests: Iterable[Request], drafter: Drafter, budget: int, corpora: Sequence[Corpus] = ()) -> Replay:
    """Runs the requests in order, with trees of `budget` nodes. The drafter remembers them, so pass a new one.

    A step keeps the longest path that matches the output, plus the token that the model would have added.
    """
    result = Replay()
    for prompt_ids, output_ids in requests:
        output, done = array("i", output_ids), 0
        session = drafter.open(array("i", prompt_ids), corpora=corpora)
        while done < len(output):
            started = time.perf_counter_ns()
            draft = session.propose(budget)
            proposed = time.perf_counter_ns()
            path = matching_path(draft, output[done : done + budget])
            kept = output[done : done + len(path) + 1]
            verified = time.perf_counter_ns()
            session.extend(kept)
            result.drafting_ns += proposed - started + time.perf_counter_ns() - verified
            result.accepted.update(SOURCES[draft.sources[node] & ~PREDICTED] for node in path)
            result.steps += 1
            done += len(kept)
        session.close()
        result.requests += 1
        result.tokens += done
    return result


def matching_path(draft: Draft, upcoming: Sequence[int]) -> list[int]:
    """Returns the nodes on the path that matches `upcoming`. One pass suffices, since a node follows its parent."""
    path: list[int] = []
    tip = -1
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent == tip and len(path) < len(upcoming) and token == upcoming[len(path)]:
            path.append(node)
            tip = node
    return path
