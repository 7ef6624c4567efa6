"""Drafting for a step's requests, and deciding how many of the drafted nodes are worth verifying."""

import time
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, chain, pairwise, repeat

from draftmesh.cython_ext.draft.drafter import Drafter, DraftSession
from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.cython_ext.sampling.ranking import SamplerRanker
from draftmesh.services.worker.corpora import CorpusSet
from draftmesh.services.worker.draft.expert_cost import ExpertCost
from draftmesh.services.worker.draft.model_budget import ModelBudget, Prices
from draftmesh.services.worker.draft.proposers import Proposer
from draftmesh.services.worker.draft.savings import StepSavings
from draftmesh.services.worker.draft.siblings import Siblings
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.draft.trained_head import HeadProposer, TrainedHead
from draftmesh.services.worker.draft.tree import Tree, prepend_grammar_tokens
from draftmesh.services.worker.heads import HeadSet
from draftmesh.services.worker.runners.output import SequenceOutput, StepOutput
from draftmesh.services.worker.sequence import Sequence
from draftmesh.shared.wire import GREEDY_BELOW, GenerateRequest, Step

_CORPUS = SOURCES.index("corpus")
_LEAST_SCORE = 0.005
_RECYCLING_BELOW = 0.5  # If the break-even score is above this, recycling logits costs more than it gains.
_CHEAPEST_NODE = 0.5  # A node that reads few new experts costs about this share of the usual.
_AVERAGING = 0.05  # The weight of the newest step in running averages.


def break_even(cost: StepCost, contexts: list[int], other_rows: int = 0) -> tuple[float, float]:
    """Returns the score below which a node lowers tokens per second, and the tokens per second without drafts."""
    plain_rate = len(contexts) / cost.decode_s(contexts)
    return max(_LEAST_SCORE, plain_rate * cost.cheapest_row_s(len(contexts) + other_rows)), plain_rate


def choose_node_counts(
    chances: list[list[float]],
    contexts: list[int],
    cost: StepCost,
    other_rows: int,
    spare_rows: int,
    drafting_s: float = 0.0,
    surcharges_s: Callable[[list[int]], list[float]] = lambda _: [],
) -> list[int]:
    """Chooses each request's number of nodes to maximize the geometric mean of their expected tokens per second.

    By the plain mean, one request that is easy to guess would take every row and slow all others down.
    `other_rows` are prefill. They move the step along the cost curve, but their own time is no reason to draft more.
    `surcharges_s` takes the request of each node in turn, and returns what a step costs beyond the curve with no node,
    with one, and so on. The last value holds for more.
    """
    rows = len(chances) + other_rows
    fixed_s = drafting_s + cost.decode_s(contexts) - cost.rows_s(rows)
    nodes = sorted(
        (before / after, request)
        for request, own in enumerate(chances)
        for before, after in pairwise(accumulate(own, initial=1.0))
    )[:spare_rows]
    known = surcharges_s([request for _, request in nodes]) or [0.0]
    surcharges, mean_tokens = chain(known, repeat(known[-1])), 1.0
    best_rate, best_count = mean_tokens / (fixed_s + cost.rows_s(rows) + next(surcharges)), 0
    for count, (inverse_gain, request) in enumerate(nodes, 1):
        mean_tokens /= inverse_gain ** (1 / len(chances))
        fixed_s += contexts[request] * cost.pair_s
        if (rate := mean_tokens / (fixed_s + cost.rows_s(rows + count) + next(surcharges))) > best_rate:
            best_rate, best_count = rate, count
    counts = [0] * len(chances)
    for _, request in nodes[:best_count]:
        counts[request] += 1
    return counts


class Speculator:
    """Drafts a tree for each request. Without a `cost`, every request gets `max_nodes` nodes."""

    def __init__(
        self,
        drafter: Drafter,
        max_nodes: int,
        cost: StepCost | None,
        proposers: Iterable[Proposer] = (),
        expert_cost: ExpertCost | None = None,
    ) -> None:
        self.expert_cost = expert_cost
        self.proposers = tuple(proposers)
        self.head_proposer = next((each for each in self.proposers if isinstance(each, HeadProposer)), None)
        self.model_budget = ModelBudget(self.proposers, timed=cost is not None)
        self.proposer_s = 0.0
        """The seconds that the last call of `draft` spent on the proposers."""
        self._drafter = drafter
        self._max_nodes = max_nodes
        self.cost = cost
        self._recycling = True
        self._corpora = CorpusSet()
        self._sessions: dict[Sequence, DraftSession] = {}
        self._siblings = Siblings()
        self._savings: StepSavings | None = None
        self._step_tokens = 0
        self._tokens = self._slowdown = 1.0
        """Running averages of a request's tokens in a step, and of a step's time over its time without drafts."""
        self._next_best = 0.0
        """A running average of the chance of the best node that was left out, which a new node has to beat."""
        self._ahead: dict[Sequence, int] = {}
        """How many grammar-forced tokens each session was given early, so that it drafts what follows them."""

    def use_corpora(self, corpora: CorpusSet) -> None:
        if corpora is not self._corpora:
            self._corpora = corpora
            for sequence, session in self._sessions.items():
                session.set_corpora(self._corpora_of(sequence.request).values())

    def use_heads(self, heads: HeadSet[TrainedHead]) -> None:
        if self.head_proposer:
            self.head_proposer.heads = heads

    def draft(self, sequences: list[Sequence], other_rows: int, spare_rows: int) -> list[Tree]:
        self.proposer_s, self._step_tokens = 0.0, 0
        if not sequences:
            return []
        if not self.cost:
            max_nodes = min(self._max_nodes, spare_rows // len(sequences))
            return self._trees(sequences, max_nodes, 0, Prices(0, 0))
        started, contexts = time.perf_counter(), [len(sequence.tokens) for sequence in sequences]
        least, plain_rate = break_even(self.cost, contexts, other_rows)
        self._recycling = least < _RECYCLING_BELOW
        speed_up = self._tokens / self._slowdown
        prices = Prices(max(least * speed_up, self._next_best), plain_rate * speed_up)
        # While prompts are being read, the device has no idle time that a proposer could use.
        least *= _CHEAPEST_NODE if self.expert_cost else 1
        trees = self._trees(sequences, self._max_nodes, least, None if other_rows else prices)
        chances = [
            _acceptance_probabilities(tree, sequence.acceptance_ratio)
            for sequence, tree in zip(sequences, trees, strict=True)
        ]
        surcharges_s = partial(self._surcharges_s, [] if other_rows else sequences, trees)
        counts = choose_node_counts(chances, contexts, self.cost, other_rows, spare_rows, self.proposer_s, surcharges_s)
        if self.proposers:
            left_out = sum(own[count] for own, count in zip(chances, counts, strict=True) if count < len(own))
            self._next_best += _AVERAGING * (left_out / len(sequences) - self._next_best)
        self._savings = StepSavings(
            self.cost,
            counts,
            other_rows,
            drafting_requests=sum(sequence in self._sessions for sequence in sequences),
            drafting_s=time.perf_counter() - started,
            proposers_s=self.model_budget.seconds_by_source if self.proposer_s else {},
        )
        return [tree.best(count) for tree, count in zip(trees, counts, strict=True)]

    def accept(self, sequence: Sequence, tree: Tree, output: SequenceOutput, step: Step, accepted: int) -> None:
        """Learns from a verified tree, and names the corpora and the time saved in `step`."""
        started, tokens = time.perf_counter(), step.tokens
        self._step_tokens += len(tokens)
        if session := self._sessions.get(sequence):
            ahead, forced = self._ahead.get(sequence, 0), tree.forced
            if self._recycling and ahead == forced:  # The session's root is then the last forced node.
                parents = [parent - forced for parent in tree.parents[forced:]]
                logits, ids = output.from_row(forced).top_tokens()
                session.recycle(tree.tokens[forced:], parents, logits.data, None if ids is None else ids.data)
            given, sources = ahead, enumerate(step.sources[ahead:], ahead)
            places = [place for place, source in sources if source & ~PREDICTED == _CORPUS]
            names = list(self._corpora_of(sequence.request)) if places else []
            for place in places:
                session.extend(array("i", tokens[given : place + 1]), ends_step=False)
                given, matches = place + 1, session.corpus_matches()
                step.corpora[place] = names[matches.index(max(matches))]
            session.extend(array("i", tokens[given:]))
            self._ahead[sequence] = max(0, ahead - len(tokens))
            sequence.note_draft(sum(tree.scores[forced:]), max(0, accepted - forced))
            if self._savings:
                step.saved_s = self._savings.of(
                    step,
                    len(sequence.tokens) - len(tokens),
                    learning_s=time.perf_counter() - started,
                    experts_s=self.expert_cost.last_surcharge_s if self.expert_cost else 0.0,
                )

    def note_rows(
        self, sequence: Sequence, position: int, output: StepOutput, rows: list[int], *, sampled: bool = True
    ) -> None:
        """Tells the proposers that `rows` of `output` hold the sequence's tokens from `position` on.

        Unless the last row was `sampled` from, they are a part of the prompt.
        """
        if sequence.request.speculation:
            for proposer in self.proposers:
                if sampled or proposer.reads_prompts:
                    proposer.note(sequence, position, output, rows)

    def observe(self, contexts: list[int], trees: list[Tree], seconds: float) -> None:
        """Learns from the time of a step that held no prefill."""
        if self.cost:
            nodes = [len(tree) for tree in trees]
            beyond_s = self.proposer_s + (self.expert_cost.last_surcharge_s if self.expert_cost else 0)
            self.cost.observe(len(trees) + sum(nodes), self.cost.attention_s(contexts, nodes), seconds - beyond_s)
            # A stall, or a proposer that caught up on a long text, says nothing about the next steps.
            slowdown = min(seconds / self.cost.decode_s(contexts), 2 * self._slowdown)
            self._slowdown += _AVERAGING * (slowdown - self._slowdown)
            self._tokens += _AVERAGING * (self._step_tokens / len(trees) - self._tokens)

    def close(self, sequence: Sequence) -> None:
        self._ahead.pop(sequence, None)
        self.model_budget.close(sequence)
        if session := self._sessions.pop(sequence, None):
            self._siblings.remove(sequence, session)
            session.close()

    def flush(self) -> None:
        self._drafter.flush()

    def _trees(self, sequences: list[Sequence], max_nodes: int, least: float, prices: Prices | None) -> list[Tree]:
        """Runs the proposers where their `prices` allow it, and then drafts from all sources."""
        for sequence in sequences:
            if sequence not in self._sessions and sequence.request.speculation and self._max_nodes:
                self._sessions[sequence] = self._open(sequence.request)
                self._siblings.add(sequence, self._sessions[sequence])
        self._siblings.introduce()
        forced = [self._forced(sequence, max_nodes) for sequence in sequences]
        if self.proposers and prices and max_nodes:
            started, passes = time.perf_counter(), self.model_budget.passes
            # A request with grammar-forced tokens already has a good draft, so it skips the proposers.
            unsure = {
                each: self._sessions[each]
                for each in sequences
                if each in self._sessions and each.is_decoding and not self._ahead.get(each)
            }
            self.model_budget.run(unsure, max_nodes, prices)
            if self.model_budget.passes > passes:
                self.proposer_s = time.perf_counter() - started
        return [
            self._propose(sequence, own, max_nodes, least / sequence.acceptance_ratio)
            for sequence, own in zip(sequences, forced, strict=True)
        ]

    def _surcharges_s(self, sequences: list[Sequence], trees: list[Tree], requests: list[int]) -> list[float]:
        if not (self.expert_cost and sequences and requests):
            return []
        tokens = [iter(tree.tokens) for tree in trees]
        roots = ((sequence, sequence.tokens[-1]) for sequence in sequences)
        nodes = ((sequences[request], next(tokens[request])) for request in requests)
        return self.expert_cost.surcharges_s(chain(roots, nodes))[len(sequences) - 1 :]

    def _forced(self, sequence: Sequence, max_nodes: int) -> list[int]:
        """Returns the next tokens that the request's grammar forces, and moves its session past them."""
        if not sequence.grammar or not (session := self._sessions.get(sequence)):
            return []
        forced = sequence.grammar.forced()[: max(0, _max_depth(sequence, max_nodes))]
        if len(forced) > (ahead := self._ahead.get(sequence, 0)):
            session.extend(array("i", forced[ahead:]))
            self._ahead[sequence] = len(forced)
        return forced

    def _propose(self, sequence: Sequence, forced: list[int], max_nodes: int, min_score: float) -> Tree:
        if not (session := self._sessions.get(sequence)):
            return Tree()
        max_depth, grammar = _max_depth(sequence, max_nodes), sequence.grammar
        draft = session.propose(max_nodes - len(forced), max_depth=max_depth - len(forced), min_score=min_score)
        guesses = Tree(draft.tokens, draft.parents, draft.sources, draft.scores)
        return prepend_grammar_tokens(forced, guesses, grammar) if grammar else guesses

    def _corpora_of(self, request: GenerateRequest) -> dict[str, Corpus]:
        return self._corpora.select(request.tenant, request.corpora)

    def _open(self, request: GenerateRequest) -> DraftSession:
        session = self._drafter.open(
            array("i", request.quoted_ids + request.prompt_ids),
            scope=request.scope,
            corpora=self._corpora_of(request).values(),
            prediction=array("i", request.prediction_ids) if request.prediction_ids else None,
            ranker=_ranker(request),
        )
        session.extend(array("i", request.output_ids))
        return session


def _max_depth(sequence: Sequence, max_nodes: int) -> int:
    return min(max_nodes, sequence.request.max_tokens - sequence.output_length - 1)


def _ranker(request: GenerateRequest) -> SamplerRanker:
    sampling = request.sampling
    if sampling.temperature < GREEDY_BELOW or sampling.top_k == 1:
        return SamplerRanker()
    return SamplerRanker(
        temperature=sampling.temperature,
        seed=request.seed,
        sample_index=request.sample_index,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        top_n_sigma=sampling.top_n_sigma,
    )


def _acceptance_probabilities(tree: Tree, acceptance_ratio: float) -> list[float]:
    forced = tree.forced
    return [1.0] * forced + [min(1.0, score * acceptance_ratio) for score in tree.scores[forced:]]
