"""`usage` and `metrics`, as both of OpenAI's routes report them."""

from collections.abc import Sequence

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.gateway.api.answers import (
    CompletionDetails,
    PromptDetails,
    RequestMetrics,
    SpeculativeDecoding,
    Usage,
)
from draftmesh.services.gateway.generate import Result
from draftmesh.services.gateway.output.draft_stats import DraftStats, Outcome


def usage_of(result: Result, n: int) -> Usage:
    choices = result.choices
    completion_tokens = sum(len(choice.output_ids) for choice in choices)
    predicted = _total([choice.drafts.predicted() for choice in choices])
    return Usage(
        prompt_tokens=result.prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=result.prompt_tokens + completion_tokens,
        prompt_tokens_details=PromptDetails(sum(choice.cached_tokens for choice in choices[::n])),
        completion_tokens_details=CompletionDetails(
            predicted.accepted, predicted.rejected, sum(choice.reasoning_tokens for choice in choices)
        ),
    )


def metrics_of(result: Result) -> RequestMetrics:
    choices = result.choices
    by_source = [choice.drafts.by_source() for choice in choices]
    return RequestMetrics(
        num_steps=sum(choice.steps for choice in choices),
        draft_sources={name: _total([outcomes[name] for outcomes in by_source]) for name in SOURCES},
        speculative_decoding=_speculative_decoding(choices[0].drafts) if len(choices) == 1 else None,
    )


def _total(outcomes: Sequence[Outcome]) -> Outcome:
    return Outcome(sum(outcome.accepted for outcome in outcomes), sum(outcome.rejected for outcome in outcomes))


def _speculative_decoding(drafts: DraftStats) -> SpeculativeDecoding:
    steps, drafted, accepted = sum(drafts.histogram), drafts.drafted.total(), drafts.accepted.total()
    return SpeculativeDecoding(
        num_spec_steps=steps,
        num_draft_tokens=drafted,
        num_accepted_draft_tokens=accepted,
        acceptance_histogram=drafts.histogram,
        mean_acceptance_length=1 + accepted / steps if steps else 1.0,
        draft_acceptance_rate=accepted / drafted if drafted else 0.0,
    )
