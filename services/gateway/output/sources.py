"""Saying which draft source each part of the text came from."""

from collections import deque

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.services.gateway.generation.events import SourcedText
from draftmesh.shared.wire import UNDRAFTED


class SourceQueue:
    """Tokens' texts wait here with their sources until the stop filter lets them out, whole or in part."""

    def __init__(self) -> None:
        self._waiting: deque[SourcedText] = deque()
        self._source: str | None = None

    def push(self, text: str, source: int | None) -> None:
        """Queues a token's text. Without a `source`, the text is the rest of the previous token's."""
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
