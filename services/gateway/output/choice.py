"""One choice as it grows: a backend's steps in, reasoning, text and tool calls out."""

from collections.abc import Sequence

from draftmesh.services.gateway.formats.parser import AnswerParser
from draftmesh.services.gateway.generation.events import Output, Reasoning, ScoredToken, Text
from draftmesh.services.gateway.output.detokenizer import Detokenizer
from draftmesh.services.gateway.output.draft_stats import DraftStats
from draftmesh.services.gateway.output.sources import SourceQueue
from draftmesh.services.gateway.output.stops import StopFilter
from draftmesh.shared.wire import FinishReason, Step


class Choice:
    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        *,
        min_tokens: int = 0,
        offset: int = 0,
        parser: AnswerParser | None = None,
        may_reason: bool = False,
        with_sources: bool = False,
    ) -> None:
        """`offset` is the length of an echoed prompt. With `may_reason`, `stops` count only in the answer."""
        self.index = index
        self.output_ids: list[int] = []
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.queued_s = 0.0
        self.steps = 0
        self.drafts = DraftStats()
        self.finish_reason: FinishReason | None = None
        self._detokenizer = detokenizer
        self._stop_filter = StopFilter(stops)
        # Only the parser knows where reasoning and its markup end. So `_stop_filter`, which reads the model's raw text,
        # waits until the parser has found the answer, and a second filter reads the text that the parser gives out.
        self._parsed_stop_filter = StopFilter(stops if may_reason else ())
        self._is_answering = not may_reason
        self._min_tokens = min_tokens
        self._offset = offset
        self._parser = parser
        self._sources = SourceQueue() if with_sources else None

    @property
    def stop_string(self) -> str:
        return self._parsed_stop_filter.stopped or self._stop_filter.stopped

    def end(self) -> None:
        """Ends the choice at a limit of the caller's own, so that its backend is asked for no further step."""
        self.finish_reason = self.finish_reason or "length"

    def advance(self, step: Step) -> Output:
        """Keeps the step's tokens up to the first that ends the choice, and returns what is now certain."""
        output = Output(self.index, is_first=not self.steps)
        kept = chars = 0
        for token in step.tokens:
            self.output_ids.append(token)
            if step.logprobs:
                output.scored.append(ScoredToken(token, self._offset, step.logprobs[kept]))
            kept += 1
            if kept < len(step.tokens) or step.finish_reason != "stop":  # The end token has no text.
                chars += self._add_token(output, self._filter(self._detokenizer.push(token), step.sources[kept - 1]))
            if self.stop_string:
                break
        if (self.stop_string or step.finish_reason) and not self._parsed_stop_filter.stopped:
            rest = "" if self.stop_string else self._filter(self._detokenizer.flush()) + self._stop_filter.flush()
            chars += self._add_text(output, rest, last=True)
        output.finish_reason = self.finish_reason = "stop" if self.stop_string else step.finish_reason
        if self._sources:
            output.sources = self._sources.take(chars)
        if (
            self.finish_reason == "stop"
            and self._parser
            and self._parser.called
            and not self._parsed_stop_filter.stopped
        ):
            output.finish_reason = "tool_calls"
        self._count(step, kept)
        return output

    def _add_token(self, output: Output, text: str) -> int:
        was_reasoning = self._parser and self._parser.in_reasoning
        chars = self._add_text(output, text, last=False)
        self.reasoning_tokens += bool(was_reasoning or (self._parser and self._parser.in_reasoning))
        return chars

    def _add_text(self, output: Output, text: str, *, last: bool) -> int:
        stops = self._parsed_stop_filter
        for part in self._parser.push(text, last=last) if self._parser else [Text(text)]:
            self._is_answering = not isinstance(part, Reasoning)
            if passed := stops.push(part.text, may_stop=self._may_stop) if isinstance(part, Text) else stops.flush():
                output.parts.append(Text(passed))
            if stops.stopped:
                break
            if not isinstance(part, Text):
                output.parts.append(part)
        if last and (held := stops.flush()):
            output.parts.append(Text(held))
        return len(text)

    @property
    def _may_stop(self) -> bool:
        return len(self.output_ids) > self._min_tokens

    def _count(self, step: Step, kept: int) -> None:
        # vLLM reports cached tokens in its last step, and the other backends in their first.
        self.cached_tokens = max(self.cached_tokens, step.cached_tokens)
        if not self.steps:
            self.queued_s = step.queued_s
        self.steps += 1
        for source, seconds in step.saved_s.items():
            self.drafts.saved_s[source] += seconds
        if step.drafted:
            self.drafts.add(step.drafted, step.sources[:kept])
            self.drafts.by_corpus.update(name for place, name in step.corpora.items() if place < kept)

    def _filter(self, text: str, source: int | None = None) -> str:
        if self._sources:
            self._sources.push(text, source)
        self._offset += len(text)
        if not self._is_answering or (self._parser and self._parser.in_reasoning):
            return self._stop_filter.flush() + text
        return self._stop_filter.push(text, may_stop=self._may_stop)
