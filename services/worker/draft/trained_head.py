"""The heads that `draftmesh train` and `--train` make, as a proposer."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, field

import numpy as np

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.proposers import Logits, Path, Proposer, Shape
from draftmesh.services.worker.heads import HeadSet
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.runners.cpu.head import HeadRunner, Node
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.head_file import HeadFile


class TrainedHead:
    """A head in memory. It runs on the CPU whatever device the served model has."""

    def __init__(self, file: HeadFile, settings: EngineSettings) -> None:
        self.hidden_layers = file.record.hidden_layers
        self.token_ids = file.arrays["token_ids"].copy()
        """The token of each column of the logits."""
        self.runner = HeadRunner(file.arrays, settings)
        self.size_bytes = self.runner.size_bytes
        self._rows = {token: row for row, token in enumerate(self.token_ids.tolist())}

    def embedding_rows(self, tokens: Items[int]) -> list[int]:
        """All tokens outside the head's vocabulary share the last row."""
        return [self._rows.get(token, len(self._rows)) for token in tokens]


@dataclass(slots=True)
class _Request:
    head: TrainedHead
    hidden: Floats
    """[layer, hidden size]: the served model's hidden states from which the request's last token was sampled."""
    length: int
    """The request's number of tokens at that moment."""
    nodes: dict[Path, Node] = field(default_factory=dict)
    """The nodes at which the head has run since."""


class HeadProposer(Proposer):
    """Runs each request's own tenant's head. A head has no attention, so it needs nothing but the last step's row."""

    source = SOURCES.index("head")
    shape = Shape.LEVELS
    reads_prompts = False

    def __init__(self, hidden_layers: tuple[int, ...], heads: HeadSet[TrainedHead] | None = None) -> None:
        self.hidden_layers = hidden_layers
        self.heads = heads or HeadSet()
        """It may be replaced between two steps."""
        self._requests: dict[Sequence, _Request] = {}

    def load(self, file: HeadFile, settings: EngineSettings) -> TrainedHead:
        """Prepares a head for `heads`. Any thread may call this."""
        if (layers := file.record.hidden_layers) != self.hidden_layers:
            raise DraftmeshError(
                f"The head reads the layers {layers}, and this worker keeps {self.hidden_layers}; train it again."
            )
        return TrainedHead(file, settings)

    def note(self, sequence: Sequence, position: int, output: StepOutput, rows: list[int]) -> None:
        if head := self.heads.select(sequence.request.tenant):
            hidden = np.concatenate([output.hidden(rows[-1:], layer) for layer in self.hidden_layers])
            self._requests[sequence] = _Request(head, hidden, len(sequence.tokens))
        else:
            self.close(sequence)

    def applies(self, sequence: Sequence) -> bool:
        request = self._requests.get(sequence)
        if not request or request.length != len(sequence.tokens):
            return False
        # A head that has been deleted or unshared since the last step must not draft once more.
        return request.head is self.heads.select(sequence.request.tenant)

    def logits(self, asked: dict[Sequence, list[Path]]) -> list[Logits]:
        passes: dict[tuple[TrainedHead, bool], list[tuple[Sequence, Path]]] = {}
        for sequence, paths in asked.items():
            for path in paths:
                passes.setdefault((self._requests[sequence].head, not path), []).append((sequence, path))
        results = {}
        for (head, are_roots), places in passes.items():
            tokens = head.embedding_rows([path[-1] if path else sequence.tokens[-1] for sequence, path in places])
            if are_roots:
                outputs = head.runner.run_roots(np.array([self._requests[each].hidden for each, _ in places]), tokens)
            else:
                parents = [self._requests[sequence].nodes[path[:-1]] for sequence, path in places]
                outputs = head.runner.run_children(parents, tokens)
            for (sequence, path), (logits, node) in zip(places, outputs, strict=True):
                self._requests[sequence].nodes[path] = node
                results[sequence, path] = Logits(logits, head.token_ids)
        return [results[sequence, path] for sequence, paths in asked.items() for path in paths]

    def close(self, sequence: Sequence) -> None:
        self._requests.pop(sequence, None)
