"""Replaying a recorded answer through the worker's own drafting, without the served model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.draft.speculator import Speculator
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.runners.output import DeviceSamples, StepOutput
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import CUDA_BATCH
from draftmesh.shared.wire import UNDRAFTED, GenerateRequest, Step


@dataclass(frozen=True)
class Recording:
    """An answer. Row i of each array is the model's output that produced `tokens[i]`."""

    tokens: list[int]
    hidden: Mapping[int, NDArray[Any]] = field(default_factory=dict)  # layer: [token, hidden size]
    top_ids: NDArray[np.integer] | None = None  # [token, rank]
    top_logits: NDArray[np.floating] | None = None  # [token, rank]

    def read_hidden(self, layer: int, rows: Iterable[int]) -> Floats:
        return self.hidden[layer][list(rows)].astype(np.float32)


def replay(speculator: Speculator, request: GenerateRequest, recording: Recording) -> list[Step]:
    """Returns the steps in which the worker would have produced the recording. It then enters the scope's history.

    The rows of rejected nodes were not recorded, so only those of accepted ones are recycled. Nor were the prompt's, so
    proposers get the hidden states from its last token on.
    """
    request = msgspec.structs.replace(request, output_ids=[], max_tokens=len(recording.tokens))
    sequence = Sequence(request, Sampler(request), lambda _: None)
    output, steps = StepOutput([], recording.read_hidden), []
    while (first := sequence.output_length) < len(recording.tokens):
        [tree] = speculator.draft([sequence], 0, CUDA_BATCH.tokens)
        step, path = _verify(tree, recording.tokens, first)
        position = len(sequence.tokens) - 1
        sequence.tokens.extend(step.tokens)
        speculator.note_rows(sequence, position, output, list(range(first, sequence.output_length)))
        sequence.cached = len(sequence.tokens) - 1
        speculator.accept(sequence, tree, _verified_rows(recording, tree, path, first), step, len(path))
        steps.append(step)
    speculator.close(sequence)
    return steps


def _verify(tree: Tree, tokens: list[int], first: int) -> tuple[Step, list[int]]:
    """Follows `tokens` from `first` on through the tree, which is too shallow to hold the last of them."""
    children = {edge: node for node, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
    path: list[int] = []
    while (node := children.get((path[-1] if path else -1, tokens[first + len(path)]))) is not None:
        path.append(node)
    sources = [*(tree.sources[node] for node in path), UNDRAFTED]
    return Step(tokens=tokens[first : first + len(path) + 1], sources=sources, drafted=tree.sources), path


def _verified_rows(recording: Recording, tree: Tree, path: list[int], first: int) -> DeviceSamples:
    """A row that was not recorded has no finite logit, so the drafter skips it."""
    shape = len(tree) + 1, 1 if recording.top_ids is None else recording.top_ids.shape[1]
    ids, logits = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    if recording.top_ids is not None and recording.top_logits is not None:
        rows, recorded = [0, *(node + 1 for node in path)], slice(first, first + len(path) + 1)
        ids[rows], logits[rows] = recording.top_ids[recorded], recording.top_logits[recorded]
    return DeviceSamples([], ids, logits)
