"""The models of a gateway that `up` has started: those that its launcher offers, and loads on demand."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace

from draftmesh.services.gateway.model_status import ModelStatus, State
from draftmesh.services.gateway.residency import Residency
from draftmesh.services.gateway.served_model import ServedModel, Shared
from draftmesh.services.gateway.served_models import ServedModels
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.launcher_api import Offer

_PINNED = -1.0


class LaunchedModels(ServedModels):
    """The launcher decides what is loaded. A model is open here for as long as it is loaded there."""

    def __init__(self, settings: GatewaySettings, shared: Shared, launcher_url: str) -> None:
        super().__init__(settings, shared)
        self._residency = Residency(launcher_url, settings)
        self._offers: dict[str, Offer] = {}
        """The offers as they were last applied."""
        self._load_started_s: dict[str, float] = {}

    async def refresh(self) -> None:
        if not self.default:
            await self._residency.refresh()

    async def unload(self, model: ServedModel) -> None:
        if model is not self.default:
            await self._residency.unload(model.name)

    def _listing_problem(self) -> str | None:
        return self._residency.unready_reason()

    def _following(self) -> AbstractAsyncContextManager[None]:
        return self._residency.following(self._client, self._apply_offers)

    @asynccontextmanager
    async def _loaded(self, model: ServedModel, keep_alive_s: float | None) -> AsyncIterator[None]:
        if model is self.default:
            yield
            return
        if model.failure:  # No other model should have to make room for one that is likely to fail again.
            await self._opened(model)
        # Reading a tokenizer pauses all streams, so a request that the launcher refuses must not cause it.
        # `_apply_offers` starts the reading when the load begins.
        async with self._residency.using(model.name, _PINNED if keep_alive_s == math.inf else keep_alive_s):
            await self._opened(model)
            if not model.pool.worker_infos():
                await model.pool.probe_now()
            yield

    async def _opened(self, model: ServedModel) -> None:
        model.open(self._store, self._client)
        await model.until_open()

    def _apply_offers(self) -> None:
        offers, before = self._residency.offers, self._offers
        for model in self:
            offer = offers.get(model.name)
            if model is not self.default and (not offer or _origin(offer) != _origin(before[model.name])):
                self._retire(model)
        for name, offer in offers.items():
            model = self._by_name.get(name) or self._add(offer)
            model.offered = _status(offer)
            if model is not self.default:
                self._count_change(model, before.get(name), offer)
                model.pool.set_workers(offer.worker_urls)
                self._want(model, offer.stays or offer.state in ("loading", "loaded"))
        self._offers = dict(offers)

    def _add(self, offer: Offer) -> ServedModel:
        settings = replace(
            self._settings.for_model(offer.name, offer.path), engine=offer.engine, chat_template=offer.chat_template
        )
        model = self._by_name[offer.name] = ServedModel(settings, self._shared, offer.task, "launcher")
        return model

    def _count_change(self, model: ServedModel, before: Offer | None, offer: Offer) -> None:
        if not before or before.state == offer.state:
            return
        started_s = self._load_started_s.pop(offer.name, None)
        if offer.state == "loading":
            self._load_started_s[offer.name] = time.monotonic()
        elif offer.state == "loaded":
            model.metrics.loads.inc()
            if started_s is not None:
                model.metrics.load_time.observe(time.monotonic() - started_s)
        elif before.state == "loaded":
            model.metrics.unloads.inc()


def _origin(offer: Offer) -> tuple[object, ...]:
    """When this changes, the gateway has to read the model's files again."""
    return offer.path, offer.task, offer.chat_template, offer.engine


def _status(offer: Offer) -> ModelStatus:
    """The state is the one that holds while no backend is ready."""
    state: State = "unloaded" if offer.state in ("unloaded", "unloading") else "loading"
    expires = offer.expires_at
    if offer.in_use and offer.keep_alive_s is not None and not (offer.pinned or offer.stays):
        expires = time.time() + offer.keep_alive_s  # The earliest time, since the count starts when its requests end.
    return ModelStatus(
        state="unavailable" if offer.stays else state,
        context_length=offer.context,
        weights_id=offer.weights_id,
        size_bytes=offer.file_bytes,
        modified=offer.modified,
        memory_bytes=offer.memory_bytes,
        expires=expires,
    )
