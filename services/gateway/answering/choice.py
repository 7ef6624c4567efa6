"""One answer as it grows: its text, where it ends, and what drafting did for the part that was kept."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import UNSET, UnsetType

from draftmesh.services.gateway.answering.logprobs import Scored
from draftmesh.services.gateway.answering.responses import Outcome, SourcedText
from draftmesh.services.gateway.answering.text import Detokenizer, StopFilter
from draftmesh.shared.wire import PREDICTED, SOURCES, UNDRAFTED, FinishReason, Step


class DraftTally:
    def __init__(self) -> None:
        self.drafted: Counter[int] = Counter()
        """Nodes verified, by source as the wire has it."""
        self.accepted: Counter[int] = Counter()
        """Nodes kept, likewise."""
        self.histogram: list[int] = []
        """Entry j counts the steps that had a draft and kept j tokens of it."""
        self._predicted: Outcome | None = None

    def by_source(self) -> dict[str, Outcome]:
        return {name: self._outcome(lambda s, n=number: s & ~PREDICTED == n) for number, name in enumerate(SOURCES)}

    def predicted(self) -> Outcome:
        """Remembered, because running usage asks every choice at each step of any."""
        if self._predicted is None:
            self._predicted = self._outcome(lambda source: bool(source & PREDICTED))
        return self._predicted

    def _outcome(self, counts: Callable[..., bool]) -> Outcome:
        drafted, accepted = (sum(n for s, n in tally.items() if counts(s)) for tally in (self.drafted, self.accepted))
        return Outcome(accepted, drafted - accepted)

    def add(self, drafted: list[int], kept_sources: list[int]) -> None:
        accepted = [source for source in kept_sources if source != UNDRAFTED]
        self._predicted = None
        self.drafted.update(drafted)
        self.accepted.update(accepted)
        self.histogram += [0] * (len(accepted) + 1 - len(self.histogram))
        self.histogram[len(accepted)] += 1


class SourceQueue:
    """Tokens' texts wait here with their sources until the stop filter lets them out, whole or in part."""

    def __init__(self) -> None:
        self._waiting: deque[SourcedText] = deque()
        self._source: str | None = None

    def push(self, text: str, source: int | None) -> None:
        """Without a `source`, the text is what was left of the token before."""
        if source is not None:
            self._source = None if source == UNDRAFTED else SOURCES[source & ~PREDICTED]
        if text:
            self._waiting.append(SourcedText(text, self._source))

    def take(self, chars: int) -> list[SourcedText]:
        taken = []
        while chars:
            first = self._waiting.popleft()
            if len(first.text) > chars:
                self._waiting.appendleft(SourcedText(first.text[chars:], first.source))
                first.text = first.text[:chars]
            taken.append(first)
            chars -= len(first.text)
        return taken


@dataclass(slots=True)
class Piece:
    """What one step adds to an answer."""

    text: str
    scored: list[Scored]
    """An entry for each token that was kept, if logprobs were asked for. Their text may still be held back."""
    sources: list[SourcedText] | UnsetType = UNSET
    """`text` again, cut into tokens, if the choice tracks sources."""


class Choice:
    def __init__(
        self, index: int, detokenizer: Detokenizer, stops: Sequence[str], *, min_tokens: int = 0, offset: int = 0
    ) -> None:
        """`offset` is the length of an echoed prompt."""
        self.index = index
        self.output_ids: list[int] = []
        self.cached_tokens = 0
        self.queued_s = 0.0
        self.steps = 0
        self.drafts = DraftTally()
        self.finish_reason: FinishReason | None = None
        self._detokenizer = detokenizer
        self._stop_filter = StopFilter(stops)
        self._min_tokens = min_tokens
        self._offset = offset
        self._sources: SourceQueue | None = None

    def track_sources(self) -> None:
        self._sources = SourceQueue()

    def advance(self, step: Step) -> Piece:
        """Keeps the step's tokens up to the first that ends the answer, and returns what is now certain."""
        piece = Piece("", [])
        kept = 0
        for token in step.tokens:
            self.output_ids.append(token)
            if step.logprobs:
                piece.scored.append(Scored(token, self._offset, step.logprobs[kept]))
            kept += 1
            if kept < len(step.tokens) or step.finish_reason != "stop":
                piece.text += self._filter(self._detokenizer.push(token), step.sources[kept - 1])
            if self._stop_filter.stopped:
                break
        if step.finish_reason and not self._stop_filter.stopped:
            piece.text += self._filter(self._detokenizer.flush()) + self._stop_filter.flush()
        self.finish_reason = "stop" if self._stop_filter.stopped else step.finish_reason
        if self._sources:
            piece.sources = self._sources.take(len(piece.text))

        # vLLM tells this with its last step, where others do with their first.
        self.cached_tokens = max(self.cached_tokens, step.cached_tokens)
        if not self.steps:
            self.queued_s = step.queued_s
        self.steps += 1
        if step.drafted:
            self.drafts.add(step.drafted, step.sources[:kept])
        return piece

    def _filter(self, text: str, source: int | None = None) -> str:
        if self._sources:
            self._sources.push(text, source)
        self._offset += len(text)
        return self._stop_filter.push(text, may_stop=len(self.output_ids) > self._min_tokens)
