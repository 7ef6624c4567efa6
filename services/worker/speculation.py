"""Drafting for a step's requests, and deciding how many of the drafted nodes are worth verifying."""

from array import array
from dataclasses import dataclass, field

from draftmesh.cython_ext.drafter import Drafter, DraftSession
from draftmesh.services.worker.corpora import CorpusSet
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.step_cost import StepCost
from draftmesh.shared.wire import GenerateRequest

_LEAST_SCORE = 0.005


@dataclass(frozen=True, slots=True)
class Tree:
    """Drafted nodes, best first, so that every prefix is a tree too. A parent of -1 is the root."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def best(self, count: int) -> "Tree":
        return Tree(self.tokens[:count], self.parents[:count], self.sources[:count], self.scores[:count])


def worthwhile_nodes(
    chances: list[list[float]], contexts: list[int], cost: StepCost, other_rows: int, spare_rows: int
) -> list[int]:
    """How many nodes of each request give the most expected tokens per second, taking the likeliest first.

    `other_rows` are prefill. They move the step along the cost curve, but their own time is no reason to draft more.
    """
    rows = len(chances) + other_rows
    tokens = float(len(chances))
    fixed_s = cost.rows_s(len(chances)) + cost.reading_s(sum(contexts)) - cost.rows_s(rows)
    best_rate, best_count = tokens / (fixed_s + cost.rows_s(rows)), 0
    nodes = sorted((-chance, request) for request, own in enumerate(chances) for chance in own)[:spare_rows]
    for count, (negated_chance, request) in enumerate(nodes, 1):
        tokens -= negated_chance
        fixed_s += contexts[request] * cost.pair_s
        if (rate := tokens / (fixed_s + cost.rows_s(rows + count))) > best_rate:
            best_rate, best_count = rate, count
    counts = [0] * len(chances)
    for _, request in nodes[:best_count]:
        counts[request] += 1
    return counts


class Speculator:
    """Without a `cost`, every request gets `max_nodes` nodes."""

    def __init__(self, drafter: Drafter, max_nodes: int, cost: StepCost | None) -> None:
        self._drafter = drafter
        self._max_nodes = max_nodes
        self._cost = cost
        self._corpora = CorpusSet()
        self._sessions: dict[Sequence, DraftSession] = {}

    def use_corpora(self, corpora: CorpusSet) -> None:
        if corpora is not self._corpora:
            self._corpora = corpora
            for sequence, session in self._sessions.items():
                session.set_corpora(corpora.select(sequence.request.tenant, sequence.request.corpora))

    def draft(self, sequences: list[Sequence], other_rows: int, spare_rows: int) -> list[Tree]:
        if not sequences:
            return []
        if not self._cost:
            max_nodes = min(self._max_nodes, spare_rows // len(sequences))
            return [self._propose(sequence, max_nodes, 0) for sequence in sequences]
        contexts = [len(sequence.tokens) for sequence in sequences]
        # No node pays unless it beats the plain step's tokens per second, so the drafter can stop there.
        plain_rate = len(sequences) / (self._cost.rows_s(len(sequences)) + self._cost.reading_s(sum(contexts)))
        least = max(_LEAST_SCORE, plain_rate * self._cost.cheapest_row_s(len(sequences) + other_rows))
        trees = [self._propose(sequence, self._max_nodes, least / sequence.trust) for sequence in sequences]
        chances = [_chances(tree, sequence.trust) for sequence, tree in zip(sequences, trees, strict=True)]
        counts = worthwhile_nodes(chances, contexts, self._cost, other_rows, spare_rows)
        return [tree.best(count) for tree, count in zip(trees, counts, strict=True)]

    def accept(self, sequence: Sequence, tree: Tree, tokens: list[int], accepted: int) -> None:
        if session := self._sessions.get(sequence):
            session.extend(array("i", tokens))
            sequence.note_draft(sum(tree.scores), accepted)

    def observe(self, contexts: list[int], trees: list[Tree], seconds: float) -> None:
        """Learns from the time of a step that held no prefill."""
        if self._cost:
            pairs = sum(context * len(tree) for context, tree in zip(contexts, trees, strict=True))
            attention_s = self._cost.reading_s(sum(contexts)) + pairs * self._cost.pair_s
            self._cost.observe(len(trees) + sum(map(len, trees)), attention_s, seconds)

    def close(self, sequence: Sequence) -> None:
        if session := self._sessions.pop(sequence, None):
            session.close()

    def flush(self) -> None:
        self._drafter.flush()

    def _propose(self, sequence: Sequence, max_nodes: int, min_score: float) -> Tree:
        request = sequence.request
        if not request.speculation or not self._max_nodes:
            return Tree()
        if sequence not in self._sessions:
            self._sessions[sequence] = self._open(request)
        max_depth = min(max_nodes, request.max_tokens - sequence.output_length - 1)
        draft = self._sessions[sequence].propose(max_nodes, max_depth=max_depth, min_score=min_score)
        return Tree(draft.tokens, draft.parents, draft.sources, draft.scores)

    def _open(self, request: GenerateRequest) -> DraftSession:
        session = self._drafter.open(
            array("i", request.prompt_ids),
            scope=request.scope,
            corpora=self._corpora.select(request.tenant, request.corpora),
            prediction=array("i", request.prediction_ids) if request.prediction_ids else None,
        )
        session.extend(array("i", request.output_ids))
        return session


def _chances(tree: Tree, trust: float) -> list[float]:
    return [min(1.0, score * trust) for score in tree.scores]
