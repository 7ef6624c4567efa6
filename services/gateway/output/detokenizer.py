"""Turning output tokens into text, one token at a time."""

from collections.abc import Collection, Sequence

from draftmesh.services.gateway.output.token_bytes import TokenBytes, utf8_decoder


class Detokenizer:
    """Yields each character as soon as it is complete. Special tokens have no text, unless they are in `shown`."""

    def __init__(self, table: TokenBytes, preceding: Sequence[int] = (), shown: Collection[int] = ()) -> None:
        self._table = table
        self._shown = shown
        self._decoder = utf8_decoder()
        self._at_start = all(token in table.special for token in preceding)

    def push(self, token: int) -> str:
        if token in self._table.special and token not in self._shown:
            return ""
        data = self._table.at_start(token) if self._at_start else self._table.of(token)
        self._at_start = False
        return self._decoder.decode(data)

    def flush(self) -> str:
        """Returns U+FFFD if the output ends inside a character, and otherwise an empty string."""
        return self._decoder.decode(b"", final=True)
