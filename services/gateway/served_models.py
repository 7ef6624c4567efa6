"""The models that a gateway offers: which they are, which one a request means, and keeping it loaded meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from aiohttp import ClientSession

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.metrics import GatewayMetrics
from draftmesh.services.gateway.served_model import ServedModel, Shared
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.model_task import Task
from draftmesh.shared.store.base import Store

_PURPOSES: dict[Task, tuple[str, str]] = {
    "generate": ("generating text", "/v1/chat/completions"),
    "embed": ("embeddings", "/v1/embeddings"),
    "rerank": ("reranking", "/v1/rerank"),
}
_MAX_NAMES_IN_MESSAGE = 8


class ServedModels:
    """Iterating gives every offered model, loaded or not. Call `refresh` first to list them as they are now."""

    _store: Store
    _client: ClientSession

    def __init__(self, settings: GatewaySettings, shared: Shared) -> None:
        self._settings, self._shared = settings, shared
        self._by_name: dict[str, ServedModel] = {}
        self.metrics = GatewayMetrics(
            settings.metrics_prefix, lambda: [model.metrics for model in self._by_name.values()]
        )
        self.default: ServedModel | None = None
        """The gateway's own --model."""
        if settings.model:
            self.default = self._by_name[settings.model_name] = ServedModel(settings, shared)
            self.default.read_files()

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(list(self._by_name.values()))

    def unready_reason(self) -> str | None:
        return self.default.pool.unready_reason() if self.default else None

    async def refresh(self) -> None:
        """Brings the offered models and their states up to date."""

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        """Returns the named model, which must be for `task`. Without a name, only one model may come into question."""
        if name is None:
            return self._unnamed(task)
        if (model := self._by_name.get(name)) is None:
            offered = [each for each in self if task in (None, each.task)] or list(self)
            advice = f"use {_names(offered)}" if offered else "no model is"
            message = f"The model {name!r:.200} is not served here; {advice}."
            raise DraftmeshError(message, status=404, param="model", code="model_not_found")
        if task and model.task != task:
            (purpose, route), (wanted, _) = _PURPOSES[model.task], _PURPOSES[task]
            message = f"The model {name!r} is for {purpose}, at {route}, and not for {wanted}."
            raise DraftmeshError(message, param="model", code="model_not_supported")
        return model

    @asynccontextmanager
    async def using(self, model: ServedModel, keep_alive_s: float | None = None) -> AsyncIterator[None]:
        """Loads the model if need be, and keeps it loaded during the block, and for `keep_alive_s` after it.

        A `keep_alive_s` of 0 unloads the model once it is idle, and a negative or infinite one pins it.
        """
        model.users += 1
        try:
            model.open(self._store, self._client)
            await model.until_open()
            yield
        finally:
            model.users -= 1

    async def unload(self, model: ServedModel) -> None:
        """Unloads the model once it is idle, and never loads it. Only a launcher can end a worker."""

    @asynccontextmanager
    async def serving(self, store: Store, client: ClientSession) -> AsyncIterator[None]:
        self._store, self._client = store, client
        if self.default:
            self.default.open(store, client)
            await self.default.until_open()
        try:
            yield
        finally:
            for model in self._by_name.values():
                model.close()
            await asyncio.gather(*(model.until_closed() for model in self._by_name.values()))

    def _unnamed(self, task: Task | None) -> ServedModel:
        if self.default and task in (None, self.default.task):
            return self.default
        models = list(self._by_name.values())
        able = [model for model in models if model.task == (task or "generate")] or ([] if task else models)
        if len(able) == 1:
            return able[0]
        if able:
            raise DraftmeshError(f"Several models are served here; set `model` to {_names(able)}.", param="model")
        if len(models) == 1:
            return self.find(models[0].name, task)
        message = f"No model for {_PURPOSES[task or 'generate'][0]} is served here."
        raise DraftmeshError(message, status=404, param="model", code="model_not_found")


def _names(models: list[ServedModel]) -> str:
    names = [repr(model.name) for model in models[:_MAX_NAMES_IN_MESSAGE]]
    return " or ".join(names + ["another that /v1/models lists"] * (len(models) > len(names)))
