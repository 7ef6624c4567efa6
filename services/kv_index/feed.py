"""A backend whose KV events kv-index subscribes to, as given by one value of --connect."""

import re
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal
from urllib.parse import quote, unquote

import msgspec

from draftmesh.errors import DraftmeshError

_TCP = re.compile(r"tcp://(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\]):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Feed:
    """A parsed `ENDPOINT[,replay=ENDPOINT][,pod=HOST:PORT][,model=NAME][,ranks=N][,duplicates=count]`.

    `str` writes it back in that form.
    """

    endpoint: str
    replay: str | None = None
    pod: str | None = None
    """The `host:port` that serves requests. By default it is read from the events' topic."""
    model: str | None = None
    """The model's name. By default it is read from the events' topic."""
    ranks: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    """The number of data-parallel ranks. Rank N uses both ports plus N."""
    duplicates: Literal["ignore", "count"] = "ignore"
    """With "count", a page that was stored twice is held until it has been removed twice."""

    @classmethod
    def parse(cls, text: str) -> "Feed":
        endpoint, *options = text.split(",")
        values = {"endpoint": endpoint}
        try:
            for option in options:
                name, _, value = option.partition("=")
                if name in values or not value or name not in _OPTIONS:
                    raise ValueError(f"{option!r} is not one of {'=, '.join(_OPTIONS)}=, each once and with a value")
                values[name] = unquote(value)
            feed = msgspec.convert(values, cls, strict=False)
            feed.of_rank(feed.ranks - 1)
        except (ValueError, msgspec.ValidationError) as error:
            raise DraftmeshError(f"Invalid value {text!r} for --connect: {error}.") from None
        return feed

    def __str__(self) -> str:
        chosen = [(field.name, getattr(self, field.name), field.default) for field in fields(self)[1:]]
        options = [f"{name}={quote(str(value), safe=':/[]@')}" for name, value, default in chosen if value != default]
        return ",".join([self.endpoint, *options])

    def of_rank(self, rank: int) -> "Feed":
        return replace(self, endpoint=_offset(self.endpoint, rank), replay=self.replay and _offset(self.replay, rank))


_OPTIONS = [field.name for field in fields(Feed)[1:]]


def _offset(endpoint: str, rank: int) -> str:
    if re.fullmatch(r"ipc://.+", endpoint) and not rank:
        return endpoint
    if not (match := _TCP.fullmatch(endpoint)) or not 0 < int(match["port"]) + rank < 65536:
        raise ValueError(f"{endpoint!r} is neither tcp://HOST:PORT nor, for a single rank, ipc://PATH")
    return f"tcp://{match['host']}:{int(match['port']) + rank}"
