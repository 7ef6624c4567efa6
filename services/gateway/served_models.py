"""The models that a gateway offers, which of them a request means, and keeping that one open meanwhile."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from aiohttp import ClientSession

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.metrics import GatewayMetrics
from draftmesh.services.gateway.served_model import ServedModel, Shared
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.model_names import resolve_name
from draftmesh.shared.model_task import Task
from draftmesh.shared.store.base import Store

_PURPOSES: dict[Task, tuple[str, str]] = {
    "generate": ("generating text", "/v1/chat/completions"),
    "embed": ("embeddings", "/v1/embeddings"),
    "rerank": ("reranking", "/v1/rerank"),
}
_MAX_NAMES_IN_MESSAGE = 8
_RETRY_FILES_S = 15.0


class ServedModels(ABC):
    """Iterating gives every offered model, loaded or not. Call `refresh` first to list them as they are now.

    A subclass finds the models beside the gateway's own --model.
    """

    _store: Store
    _client: ClientSession

    def __init__(self, settings: GatewaySettings, shared: Shared) -> None:
        self._settings, self._shared = settings, shared
        self._by_name: dict[str, ServedModel] = {}
        self._retired: list[ServedModel] = []
        self.default: ServedModel | None = None
        """The gateway's own --model."""
        if settings.model:
            self.default = self._by_name[settings.model_name] = ServedModel(settings, shared)
            self.default.read_files()
            self.default.is_wanted = True
        self.metrics = GatewayMetrics(
            settings.metrics_prefix, lambda: [model.metrics for model in self._by_name.values()]
        )

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(list(self._by_name.values()))

    def unready_reason(self) -> str | None:
        """Only the gateway's own --model counts. Another that is down must not take the gateway out of service."""
        return self.default.pool.unready_reason() if self.default else self._listing_problem()

    async def refresh(self) -> None:  # noqa: B027 - a subclass need not override it
        """Brings the offered models up to date."""

    async def unload(self, model: ServedModel) -> None:  # noqa: B027 - only a launcher can end a worker
        """Unloads the model once it is idle, and never loads it."""

    def get(self, name: str) -> ServedModel | None:
        return self._by_name.get(resolve_name(name, self._by_name) or "")

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        """Returns the named model, which must be for `task`. Without a name, only one model may come into question."""
        if (model := self.get(name) if name else self._unnamed(task)) is None:
            raise self._not_found(name, task)
        if task and model.task != task:
            (purpose, route), (wanted, _) = _PURPOSES[model.task], _PURPOSES[task]
            message = f"The model {model.name!r} is for {purpose}, at {route}, and not for {wanted}."
            raise DraftmeshError(message, param="model", code="model_not_supported")
        return model

    @asynccontextmanager
    async def using(self, model: ServedModel, keep_alive_s: float | None = None) -> AsyncIterator[None]:
        """Loads the model if need be, and keeps it loaded during the block, and for `keep_alive_s` after it.

        A `keep_alive_s` of 0 unloads the model once it is idle, and a negative or infinite one pins it.
        """
        model.users += 1
        try:
            async with self._loaded(model, keep_alive_s):
                yield
        finally:
            model.users -= 1
            if not (model.users or model.is_wanted):
                model.close()

    @asynccontextmanager
    async def serving(self, store: Store, client: ClientSession) -> AsyncIterator[None]:
        self._store, self._client = store, client
        try:
            if self.default:
                self.default.open(store, client)
                await self.default.until_open()
            async with self._following():
                yield
        finally:
            await asyncio.gather(*(model.shut_down() for model in (*self._by_name.values(), *self._retired)))

    @abstractmethod
    def _following(self) -> AbstractAsyncContextManager[None]:
        """Keeps the models up to date during the block."""

    @abstractmethod
    def _loaded(self, model: ServedModel, keep_alive_s: float | None) -> AbstractAsyncContextManager[None]:
        """Enters when the model is open and its workers have been probed."""

    @abstractmethod
    def _listing_problem(self) -> str | None:
        """Why the gateway cannot tell which models there are."""

    def _want(self, model: ServedModel, is_wanted: bool) -> None:
        """Opens the model, or closes it as soon as no request holds it."""
        model.is_wanted = is_wanted
        if is_wanted and time.monotonic() > model.failed_s + _RETRY_FILES_S:
            model.open(self._store, self._client)
        elif not (is_wanted or model.users):
            model.close()

    def _retire(self, model: ServedModel) -> None:
        """Frees the model's name. The requests that hold it run to their end."""
        self._want(model, False)
        self._retired = [each for each in self._retired if each.users or not each.is_closed] + [model]
        del self._by_name[model.name]

    def _unnamed(self, task: Task | None) -> ServedModel | None:
        if self.default and task in (None, self.default.task):
            return self.default
        models = list(self._by_name.values())
        able = [model for model in models if model.task == (task or "generate")] or ([] if task else models)
        if len(able) > 1:
            raise DraftmeshError(f"Several models are served here; set `model` to {_names(able)}.", param="model")
        return able[0] if able else models[0] if len(models) == 1 else None

    def _not_found(self, name: str | None, task: Task | None) -> DraftmeshError:
        if not self.default and (problem := self._listing_problem()):
            return DraftmeshError(problem, status=503)
        if not name:
            message = f"No model for {_PURPOSES[task or 'generate'][0]} is served here."
        elif offered := [model for model in self if task in (None, model.task)] or list(self):
            message = f"The model {name!r:.200} is not served here; use {_names(offered)}."
        else:
            message = f"The model {name!r:.200} is not served here, and neither is any other."
        return DraftmeshError(message, status=404, param="model", code="model_not_found")


def _names(models: list[ServedModel]) -> str:
    names = [repr(model.name) for model in models[:_MAX_NAMES_IN_MESSAGE]]
    return " or ".join(names + ["another that /v1/models lists"] * (len(models) > len(names)))
