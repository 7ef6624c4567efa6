"""Cutting a stream of text at a stop string."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on up to the earliest stop string, holding back only a tail that may start one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = ""
        """The stop string that was found, or an empty string."""
        self._stops = stops
        self._first_chars = {stop[0] for stop in stops}
        self._held = ""

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain.

        A stop string counts only if it ends in `text`, and only with `may_stop`.
        """
        if not self._stops:
            return text
        old_chars, text = len(self._held), self._held + text
        starts = ((text.find(stop, max(0, old_chars - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (matches := [match for match in starts if match[0] >= 0]):
            (start, self.stopped), self._held = min(matches), ""
            return text[:start]
        cut = next((i for i in range(len(text)) if self._may_start_stop(text, i)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_start_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._first_chars:
            return False
        tail = text[start:]
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)
