"""Which model answers each row of a batch, so that a run never continues one model's answers with another's."""

import asyncio
import time
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from draftmesh.batch.output import Origin
from draftmesh.client.http import Server, client_of
from draftmesh.client.models import Card, candidates, card_named, fetch_cards, names_of
from draftmesh.errors import DraftmeshError

_POLL_S = 0.25
_TASK_OF_URL = {"/v1/embeddings": "embed", "/v1/rerank": "rerank"}


class Wanted(NamedTuple):
    """What a row says about its model."""

    name: str | None
    task: str

    @classmethod
    def of(cls, name: str | None, url: str) -> "Wanted":
        return cls(name, _TASK_OF_URL.get(url, "generate"))


class Models(NamedTuple):
    cards: list[Card]

    def card(self, wanted: Wanted) -> Card | None:
        """The only model of another server stands for every name, since such servers answer to several."""
        if len(self.cards) == 1 and not self.cards[0].is_draftmesh:
            return self.cards[0]
        if wanted.name:
            return card_named(self.cards, wanted.name)
        able = candidates(self.cards, wanted.task)
        return able[0] if len(able) == 1 else None

    def origin(self, wanted: Wanted) -> Origin:
        card = self.card(wanted)
        return Origin(model=wanted.name or (card.id if card else ""), weights_id=card.weights_id if card else None)

    def refuse_ambiguous(self, wanted: Collection[Wanted]) -> None:
        for name, task in wanted:
            if not name and len(able := candidates(self.cards, task)) > 1:
                raise DraftmeshError(
                    f"Some rows name no model, and the server has several ({names_of(able)}); "
                    "give --model, or a `model` in each row's body."
                )


async def models_of_server(server: Server, wanted: Collection[Wanted], patience_s: float) -> Models:
    """Asks a server for its models. A gateway learns the weights from a model's first worker, so this waits for one."""
    deadline_s = time.monotonic() + patience_s
    async with client_of(server.url, server.api_key) as (client, url):
        while True:
            models = Models(await fetch_cards(client, url))
            if models.cards and not any(map(_awaits_worker, filter(None, map(models.card, wanted)))):
                return models
            if time.monotonic() >= deadline_s:
                raise DraftmeshError(f"The server at {url} has no worker that is ready; {url}/health says why.")
            await asyncio.sleep(_POLL_S)


def _awaits_worker(card: Card) -> bool:
    """A model that loads on demand states its context length from the start, and a request would load it."""
    return card.is_draftmesh and card.max_model_len is None


def model_on_disk(model: str, quantize: Literal["q8_0", "q4_0"] | None, data_path: Path) -> Models:
    """Returns what a mesh with these settings would serve, without loading the model."""
    from draftmesh.services.worker.runners.select import open_servable_model
    from draftmesh.services.worker.settings import EngineSettings
    from draftmesh.shared.model_files.identity import weights_id

    files = open_servable_model(model, EngineSettings(quantize=quantize))
    return Models([Card(model, weights_id=weights_id(files, quantize, data_path))])
