"""The models that a server lists, and which of them a command means."""

import msgspec
from aiohttp import ClientSession

from draftmesh.client.http import request
from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_names import resolve_name


class Card(msgspec.Struct, frozen=True):
    """An entry of /v1/models. Other servers, and earlier releases, leave out most fields."""

    id: str
    owned_by: str | None = None
    task: object = "generate"
    state: object = None
    max_model_len: int | None = None
    weights_id: str | None = None

    @property
    def is_draftmesh(self) -> bool:
        return self.owned_by == "draftmesh"


class _Cards(msgspec.Struct):
    data: list[Card]


async def fetch_cards(client: ClientSession, url: str) -> list[Card]:
    async with request(client, "GET", f"{url}/v1/models") as response:
        return msgspec.json.decode(await response.read(), type=_Cards).data


def card_named(cards: list[Card], name: str) -> Card | None:
    by_name = {card.id: card for card in cards}
    return by_name.get(resolve_name(name, by_name) or "")


def candidates(cards: list[Card], task: str) -> list[Card]:
    """The models that a request without a name could mean. Other servers do not tell tasks, so their first counts."""
    return [card for card in cards if card.task == task] if cards and cards[0].is_draftmesh else cards[:1]


def choose_generating(cards: list[Card], name: str | None, url: str) -> str:
    """Returns the name to ask for. Other servers may answer to names that they do not list."""
    if not cards:
        raise DraftmeshError(f"The server at {url} lists no model.")
    able = [card.id for card in candidates(cards, "generate")]
    if name and not cards[0].is_draftmesh:
        return name
    if name and (card := card_named(cards, name)) and card.id in able:
        return card.id
    if not able:
        raise DraftmeshError(f"The server at {url} has no model that generates text, only {names_of(cards)}.")
    if not name and len(able) == 1:
        return able[0]
    problem = f"has no model {name!r} that generates text" if name else "has several models"
    raise DraftmeshError(f"The server at {url} {problem}; give --model {' or '.join(able)}.")


def names_of(cards: list[Card]) -> str:
    return ", ".join(card.id for card in cards)
