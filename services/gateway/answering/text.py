"""Turning output tokens into text, one token at a time."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
_MOST_INCOMPLETE_BYTES = 3
_MOST_PENDING_TOKENS = 16


class Detokenizer:
    """Yields each character as soon as it is complete.

    The library's `DecodeStream` withholds all of a token that ends inside a character, which would let a stop string
    end the output a token late, and it cannot be flushed.
    """

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # Some decoders drop a text's first space, so new tokens are decoded behind a few whose text is known.
        self._context: list[int] = []
        self._pending: list[int] = []
        self._known_chars = 0
        for count in range(1, 5):
            if self._restart_from(list(preceding[-count:])):
                break

    def push(self, token: int) -> str:
        self._pending.append(token)
        text: str = self._tokenizer.decode(self._context + self._pending)
        new = text[self._known_chars :].rstrip(_INCOMPLETE)
        self._known_chars += len(new)
        # A control token has no text, so a run of them would pile up. It is doubled to tell it from a dropped space.
        if not new and not self._tokenizer.decode([token, token]):
            self._pending.pop()
        elif self._known_chars >= len(text):  # With byte fallback, a run of U+FFFD shrinks when it becomes valid.
            self._restart_from(self._pending)
        elif len(self._pending) > _MOST_PENDING_TOKENS:
            new += self._release_invalid(text)
        return new

    def flush(self) -> str:
        """What is left at the end: incomplete bytes, as U+FFFD."""
        text: str = self._tokenizer.decode(self._context + self._pending)
        return text[self._known_chars :]

    def _release_invalid(self, text: str) -> str:
        """Only the end of a run of U+FFFD can still become a character. Kept whole, a run takes quadratic time."""
        held = min(len(text) - self._known_chars, _MOST_INCOMPLETE_BYTES)
        released = text[self._known_chars : -held]
        self._context, self._pending = [], self._pending[-_MOST_PENDING_TOKENS:]
        self._known_chars = len(self._tokenizer.decode(self._pending)) - held
        return released

    def _restart_from(self, tokens: list[int]) -> bool:
        text = self._tokenizer.decode(tokens)
        if not text or text.endswith(_INCOMPLETE):
            return False
        self._context, self._pending, self._known_chars = tokens, [], len(text)
        return True


class StopFilter:
    """Passes text on up to the earliest stop string, holding back only a tail that may start one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._first_chars = {stop[0] for stop in stops}
        self._held = ""

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """Only a match that ends in `text` counts, so one that was completed without `may_stop` never does."""
        if not self._stops:
            return text
        old_chars, text = len(self._held), self._held + text
        starts = (text.find(stop, max(0, old_chars - len(stop) + 1)) for stop in self._stops)
        if may_stop and (matches := [start for start in starts if start >= 0]):
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        cut = next((i for i in range(len(text)) if self._may_start_stop(text, i)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held

    def _may_start_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._first_chars:
            return False
        tail = text[start:]
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)
