"""The figures of `draftmesh replay`: one log, replayed at several budgets, with and without the corpus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.settings import DraftSettings
from draftmesh.simulator.replay import Request, replay
from draftmesh.simulator.under_load import Load

_BUDGETS = {4, 8, 16, 32, 64}
_SOURCES = ("prompt", "history", "corpus")


@dataclass(frozen=True, kw_only=True)
class Run:
    draft_tokens: int
    corpus: bool
    steps: int
    tokens_per_step: float
    draft_us: float
    by_source: dict[str, float]
    """Tokens per step from each source. "model" counts undrafted tokens, so the values add up to the total."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """All runs. `tokens_per_step` and `draft_us` repeat the run at `draft_tokens`, with the corpus if there is one."""

    tokens_per_step: float
    draft_us: float
    draft_tokens: int
    policy: str
    requests: int
    output_tokens: int
    corpus_tokens: int
    runs: list[Run]
    load: Load | None = None

    def series(self, *, corpus: bool) -> list[Run]:
        return [run for run in self.runs if run.corpus == corpus]


def forecast(
    requests: Sequence[Request], corpora: Sequence[Corpus], settings: DraftSettings, progress: Callable[[str], None]
) -> Forecast:
    runs = []
    for budget in sorted(_BUDGETS | {settings.draft_tokens}):
        progress(f"Replaying with {budget} draft tokens")
        for offered in [(), corpora] if corpora else [()]:
            runs.append(_run(requests, offered, settings, budget))
    chosen = [run for run in runs if run.draft_tokens == settings.draft_tokens][-1]
    return Forecast(
        tokens_per_step=chosen.tokens_per_step,
        draft_us=chosen.draft_us,
        draft_tokens=settings.draft_tokens,
        policy=settings.policy,
        requests=len(requests),
        output_tokens=sum(len(request.output_ids) for request in requests),
        corpus_tokens=sum(corpus.tokens for corpus in corpora),
        runs=runs,
    )


def _run(requests: Sequence[Request], corpora: Sequence[Corpus], settings: DraftSettings, budget: int) -> Run:
    if settings.corpus_nodes:  # Keep the corpus's share of the tree the same at every budget.
        share = max(1, settings.corpus_nodes * budget // settings.draft_tokens)
        settings = replace(settings, draft_tokens=budget, corpus_nodes=share)
    result = replay(requests, new_drafter(settings), budget, corpora)
    tokens = {"model": result.tokens - result.accepted.total()} | {name: result.accepted[name] for name in _SOURCES}
    return Run(
        draft_tokens=budget,
        corpus=bool(corpora),
        steps=result.steps,
        tokens_per_step=result.tokens_per_step,
        draft_us=result.draft_us,
        by_source={name: count / result.steps for name, count in tokens.items()},
    )
