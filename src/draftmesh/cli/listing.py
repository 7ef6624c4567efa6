"""What `corpora list` and `heads list` share when they cover several models."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from draftmesh.cli.store_settings import StoreOrServerSettings
from draftmesh.client.http import client_of
from draftmesh.client.models import candidates, fetch_cards
from draftmesh.errors import DraftmeshError

Info = TypeVar("Info", bound=msgspec.Struct)


@dataclass(frozen=True)
class Listed(Generic[Info]):
    """A corpus or a head, with its model and its tenant where the command does not imply them."""

    info: Info
    model: str | None = None
    tenant: str | None = None

    def as_json(self) -> dict[str, Any]:
        owners = {"model": self.model, "tenant": self.tenant}
        return {**msgspec.to_builtins(self.info), **{key: name for key, name in owners.items() if name is not None}}

    def cells(self, columns: Sequence[str]) -> list[str]:
        return [getattr(self, column) or "" for column in columns]


def owner_columns(rows: Sequence[Listed[Any]]) -> list[str]:
    return [column for column in ("model", "tenant") if any(getattr(row, column) for row in rows)]


async def models_to_ask(settings: StoreOrServerSettings) -> Sequence[str | None]:
    """Returns the generating models of a gateway that has several and is asked for none, and otherwise only None."""
    if settings.url and not settings.names_model:
        with suppress(DraftmeshError):  # An ingest server lists no models. Any other fault recurs in the next request.
            async with client_of(settings.url, settings.api_key) as (client, url):
                if len(able := candidates(await fetch_cards(client, url), "generate")) > 1:
                    return [card.id for card in able]
    return [None]
