"""Heads that others have trained and published, as proposers: EAGLE-3, and Gemma 4's assistant.

Both read a token and the hidden state before it. That state comes from the served model for real text, and from the
head itself after a guess. So a node can run only after its parent, and a pass runs one level of a request's tree.
"""

from dataclasses import dataclass, field

import numpy as np

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.proposers import MAX_PATH, Logits, MtpProposer, Path, Proposer, Shape
from draftmesh.services.worker.draft.step_cost import StepCost, measure_step_cost
from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.batch import Batch, Floats, pages_for
from draftmesh.services.worker.runners.cpu.published_heads import (
    AssistantRunner,
    Eagle3Runners,
    cpu_head_config,
    load_assistant,
    load_eagle3,
)
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.families.eagle3 import Eagle3Config

_TIMED_ROWS = 32


class PublishedHead:
    """A head that is not loaded yet. It shares parts of the served model, which must be loaded first."""

    def __init__(self, files: ModelFiles, served: ModelFiles) -> None:
        self._files, self._served = files, served
        config = self._config = cpu_head_config(files, served)
        self.hidden_layers = config.target_layers if isinstance(config, Eagle3Config) else ()
        """The served layers whose states are needed for every row.

        An assistant reads only the last state of output rows, which the CPU kernels always keep. So a prompt's other
        rows still skip the layers that share keys.
        """

    def load(self, served: Runner, settings: EngineSettings) -> Proposer:
        try:
            if isinstance(self._config, Eagle3Config):
                return Eagle3Proposer(load_eagle3(self._files, self._config, self._served, served, settings))
            return AssistantProposer(load_assistant(self._files, self._config, served, settings))
        except DraftmeshError as error:
            raise DraftmeshError(f"--draft-model: {error}") from None


@dataclass
class _Tree:
    """The nodes that a head has run for one request in the current step."""

    root_input: Floats
    states: dict[Path, Floats] = field(default_factory=dict)
    """The head's hidden state after each node, which is the input of the node's children."""
    stem: Path = ()
    """The path whose keys and values follow the root's in an EAGLE-3 head's cache."""

    def input_of(self, path: Path) -> Floats:
        return self.states[path[:-1]] if path else self.root_input


def _token_of(sequence: Sequence, path: Path, embedded_tokens: int) -> int:
    """The head and the served model may each have more rows for padding or for added tokens."""
    return min(path[-1] if path else sequence.tokens[-1], embedded_tokens - 1)


class AssistantProposer(Proposer):
    """Gemma 4's assistant. It has no cache to fill, so it can guess for any number of requests from their first token.

    Every node is a query at the position of the request's last token, and sees only the served model's keys.
    """

    source = SOURCES.index("draft_model")
    shape = Shape.LEVELS
    hidden_layers = (LAST_LAYER,)
    reads_prompts = False
    reads_served_cache = True

    def __init__(self, runner: AssistantRunner) -> None:
        self.runner = runner
        self._trees: dict[Sequence, _Tree] = {}

    def measure_cost(self) -> StepCost:
        return measure_step_cost(self.runner, _TIMED_ROWS)

    def note(self, sequence: Sequence, position: int, output: StepOutput, rows: list[int]) -> None:
        self._trees[sequence] = _Tree(output.hidden(rows[-1:])[0])

    def applies(self, sequence: Sequence) -> bool:
        return sequence in self._trees and sequence.is_decoding  # A preempted request lacks its keys for a while.

    def logits(self, asked: dict[Sequence, list[Path]]) -> list[Logits]:
        batch = Batch(max(len(sequence.pages) for sequence in asked))
        nodes = [(sequence, path) for sequence, paths in asked.items() for path in paths]
        for sequence, path in nodes:
            token = _token_of(sequence, path, self.runner.embedded_tokens)
            batch.add(sequence.pages, sequence.cached - 1, [token], outputs=1, window_pages=sequence.window_pages)
        batch.input_hidden = np.array([self._trees[sequence].input_of(path) for sequence, path in nodes])
        output, logits, ids = self.runner.guess(batch)
        for (sequence, path), state in zip(nodes, output.hidden(batch.output_rows), strict=True):
            self._trees[sequence].states[path] = state
        return [Logits(values, None if ids is None else ids[row]) for row, values in enumerate(logits)]

    def close(self, sequence: Sequence) -> None:
        self._trees.pop(sequence, None)


class Eagle3Proposer(MtpProposer):
    """An EAGLE-3 head. Like an MTP head, it keeps the served model's states until it is asked for a guess."""

    source = SOURCES.index("draft_model")
    shape = Shape.LEVELS

    def __init__(self, runners: Eagle3Runners) -> None:
        super().__init__(runners.layer, runners.embedded_tokens)
        self.hidden_layers = runners.target_layers
        self._fusion, self._token_ids = runners.fusion, runners.token_ids
        self._trees: dict[Sequence, _Tree] = {}

    def applies(self, sequence: Sequence) -> bool:
        slot = self._slots.get(sequence)
        return slot is not None and slot.unread > 0 and slot.end == len(sequence.tokens) - 1

    def rows(self, sequence: Sequence, paths: list[Path]) -> int:
        if paths == [()]:
            return self._slots[sequence].unread
        trunk, nodes = _plan(self._trees[sequence].stem, paths)
        return len(trunk) + len(nodes) if len(trunk[-1]) + len(nodes) <= MAX_PATH else 0

    def logits(self, asked: dict[Sequence, list[Path]]) -> list[Logits]:
        batch = Batch(self._pages)
        inputs = [
            self._add_text(batch, sequence) if paths == [()] else self._add_nodes(batch, sequence, paths)
            for sequence, paths in asked.items()
        ]
        batch.input_hidden = np.concatenate(inputs)
        output = self.runner.run(batch)
        states = iter(output.hidden(batch.output_rows))
        for sequence, paths in asked.items():
            self._trees[sequence].states |= {path: next(states) for path in paths}
        return [Logits(values, self._token_ids) for each in output.sequences for values in each.logits]

    def close(self, sequence: Sequence) -> None:
        super().close(sequence)
        self._trees.pop(sequence, None)

    def _add_text(self, batch: Batch, sequence: Sequence) -> Floats:
        """Adds the text that the head has not read, which ends at the root. Returns the rows' input states."""
        slot = self._slots[sequence]
        tokens = [min(token, self._embedded_tokens - 1) for token in sequence.tokens[-slot.unread :]]
        fusion = Batch(pages_for(len(tokens)))
        fusion.add(range(fusion.pages_stride), 0, tokens, outputs=len(tokens))
        fusion.input_hidden = np.array(list(slot.hidden)[-slot.unread :])
        fused = self._fusion.run(fusion).logits
        self._add(batch, slot, slot.settled, tokens)
        slot.settled, slot.unread = slot.settled + slot.unread, 0
        self._trees[sequence] = _Tree(fused[-1])
        return fused

    def _add_nodes(self, batch: Batch, sequence: Sequence, paths: list[Path]) -> Floats:
        """Adds `paths`, and those of their ancestors whose keys the cache lacks. Returns the rows' input states."""
        slot, tree = self._slots[sequence], self._trees[sequence]
        trunk, nodes = _plan(tree.stem, paths)
        index_of = {path: index for index, path in enumerate(nodes)}
        tokens = [_token_of(sequence, path, self._embedded_tokens) for path in trunk + nodes]
        batch.add(
            self._pages_of(slot),
            slot.settled - 1 + len(trunk[0]),
            tokens[: len(trunk)],
            tokens[len(trunk) :],
            [index_of.get(path[:-1], -1) for path in nodes],
            outputs=len(paths),
        )
        tree.stem = trunk[-1]
        return np.array([tree.input_of(path) for path in trunk + nodes])


def _plan(cached: Path, paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the rows of a pass for `paths`, which come last, as a batch's trunk and nodes.

    The trunk ends where the paths part. It starts after what they share with `cached`, but has at least one row.
    """
    stem = _shared(paths)
    first = min(len(_shared([cached, stem])) + 1, len(stem))
    trunk = [stem[:depth] for depth in range(first, len(stem) + 1)]
    ancestors = dict.fromkeys(path[:depth] for path in paths for depth in range(len(stem) + 1, len(path)))
    return trunk, [*ancestors, *paths] if len(paths) > 1 else []


def _shared(paths: list[Path]) -> Path:
    first, last = min(paths), max(paths)
    return first[: next((depth for depth, token in enumerate(first) if token != last[depth]), len(first))]
