"""The launcher: it starts and stops the models' workers as the policy decides, and says what is on offer."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.policy import Policy, Slot, Ticket
from draftmesh.mesh.settings import worker_settings
from draftmesh.mesh.supervisor import OnDemandWorker, stop_all
from draftmesh.mesh.survey import MEMORY, Surveyed, capacity_for
from draftmesh.shared.launcher_api import Offer, Update
from draftmesh.shared.memory import MemoryBudget, in_gib

DEFAULT_IDLE_UNLOAD_S = 300.0


@dataclass
class _Model:
    surveyed: Surveyed
    workers: list[OnDemandWorker] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a worker's state changes, or the policy wants the model gone."""
    failure: str = ""


class Launcher:
    """It sets a timer only for the next expiry, so it costs nothing while no model is loaded."""

    def __init__(self, budget: MemoryBudget, console: MeshConsole, *, firm_pins: bool) -> None:
        self.offers: dict[str, Offer] = {}
        self.listeners: list[Callable[[Update], None]] = []
        """Each is told of a change before anyone who waits for it resumes."""
        self._budget, self._console = budget, console
        self._policy = Policy(firm_pins=firm_pins)
        self._models: dict[str, _Model] = {}
        self._waiting: dict[Ticket, tuple[str, asyncio.Future[None]]] = {}
        self._lifetimes: dict[str, asyncio.Task[None]] = {}
        self._timer: asyncio.Handle | None = None
        self._is_closed = False

    def is_unused(self, name: str) -> bool:
        return name not in self._policy.slots or self._policy.is_unused(name)

    def change_offers(self, added: Sequence[Surveyed], withdrawn: Collection[str] = ()) -> None:
        """A model may be replaced or withdrawn only while `is_unused`."""
        for name in withdrawn:
            self._models.pop(name, None)
            self._policy.slots.pop(name, None)
        self._policy.capacity |= capacity_for(added, self._budget)
        for model in added:
            self._models[model.offer.name] = _Model(model)
            if not model.offer.stays:
                self._policy.slots[model.offer.name] = Slot(model.needs(self._policy.capacity), _idle_unload_s(model))
        self._step()

    def acquire(self, ticket: Ticket, name: str, keep_alive_s: float | None = None) -> asyncio.Future[None]:
        """The result comes once the model is loaded, and it stays so until `release`. Always call `release`."""
        lease: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if not (model := self._models.get(name)):
            lease.set_exception(_not_served(name))
        elif model.surveyed.refusal:
            lease.set_exception(DraftmeshError(model.surveyed.refusal, code="model_too_large"))
        elif model.surveyed.offer.stays:
            lease.set_result(None)
        else:
            self._waiting[ticket] = name, lease
            self._policy.acquire(ticket, name, keep_alive_s)
            self._step_soon()
        return lease

    def release(self, ticket: Ticket) -> None:
        if waiting := self._waiting.pop(ticket, None):
            waiting[1].cancel()
        self._policy.release(ticket, time.monotonic())
        self._step_soon()

    async def unload(self, name: str) -> None:
        """Unpins the model. If it is idle, this returns when it is gone; otherwise it goes when it is idle."""
        if name not in self._models:
            raise _not_served(name)
        if self._models[name].surveyed.offer.stays:
            raise DraftmeshError(f"{name} stays loaded. Only `draftmesh up --idle-unload-s` lets a single model go.")
        self._policy.expire(name)
        self._step()
        if self._policy.slots[name].state == "unloading":
            await asyncio.wait([self._lifetimes[name]])

    def close(self) -> list[OnDemandWorker]:
        """Starts no more workers, and returns those that the caller has to stop before `wait_closed`."""
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        return [worker for model in self._models.values() for worker in model.workers]

    async def wait_closed(self) -> None:
        for task in (lifetimes := list(self._lifetimes.values())):
            task.cancel()
        await asyncio.gather(*lifetimes, return_exceptions=True)

    def _step_soon(self) -> None:
        """A burst of requests then takes one pass over the queue."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._is_closed:
            return
        decisions = self._policy.decide(now_s := time.monotonic())
        for name, successor in decisions.unload.items():
            self._console.announce(f"Unloading {name}" + (f" to make room for {successor}." if successor else "."))
            self._models[name].changed.set()
        for name in decisions.load:
            self._start(name)
        self._publish()
        for ticket in [*decisions.grant, *decisions.refuse]:
            name, lease = self._waiting.pop(ticket)
            if lease.cancelled():
                continue
            if ticket in decisions.refuse:
                lease.set_exception(self._refusal(name, decisions.refuse[ticket]))
            else:
                lease.set_result(None)
        if (expiry_s := self._policy.next_expiry_s()) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(expiry_s - now_s, self._step)

    def _start(self, name: str) -> None:
        self._console.announce(f"Loading {name}.")
        model = self._models[name]
        model.workers = [
            OnDemandWorker(worker_settings(model.surveyed.settings, device), self._console, model.changed.set)
            for device in model.surveyed.devices
        ]
        for worker in model.workers:
            worker.start()
        self._lifetimes[name] = asyncio.create_task(self._lifetime(name, model))

    async def _lifetime(self, name: str, model: _Model) -> None:
        """Tells the policy what the model's workers do, from their start until they have ended."""
        slot, started_s, failed = self._policy.slots[name], time.monotonic(), None
        while slot.state != "unloading":
            ready = sum(worker.is_ready for worker in model.workers)
            if slot.state == "loaded" and not ready:
                self._policy.restarting(name)
                started_s = time.monotonic()
            if slot.state == "loading" and (failed := next((each for each in model.workers if each.has_ended), None)):
                break
            if slot.state == "loading" and ready == len(model.workers):
                self._policy.loaded(name, time.monotonic())
                self._console.announce(f"Loaded {name} in {time.monotonic() - started_s:.1f} s.")
            self._step()
            await model.changed.wait()
            model.changed.clear()
        await stop_all(model.workers)
        model.workers = []
        del self._lifetimes[name]
        if failed and not self._is_closed:
            model.failure = f"{name} could not be loaded. {failed.start_error}"
            self._console.warn(model.failure)
            self._policy.failed(name, time.monotonic())
        else:
            self._policy.unloaded(name)
        self._step()

    def _refusal(self, name: str, pinned: list[str]) -> DraftmeshError:
        if not pinned:
            return DraftmeshError(self._models[name].failure, status=503, code="model_load_failed")

        def described(name: str) -> str:
            model = self._models[name].surveyed
            return f"{name} ({' and '.join([in_gib(model.offer.memory_bytes), *model.gpus])})"

        message = (
            f"{described(name)} does not fit into {in_gib(self._policy.capacity[MEMORY])} beside what is pinned: "
            f"{', '.join(map(described, pinned))}. The operator can unpin a model with a `keep_alive` of 0."
        )
        return DraftmeshError(message, status=503, code="model_does_not_fit")

    def _publish(self) -> None:
        before, self.offers = self.offers, {name: self._offer(name, model) for name, model in self._models.items()}
        if before != self.offers:
            update = Update(
                list(self.offers), [offer for name, offer in self.offers.items() if offer != before.get(name)]
            )
            for listener in self.listeners:
                listener(update)

    def _offer(self, name: str, model: _Model) -> Offer:
        if not (slot := self._policy.slots.get(name)):
            return msgspec.structs.replace(model.surveyed.offer, state="loaded")
        remaining_s = slot.expires_s - time.monotonic()
        return msgspec.structs.replace(
            model.surveyed.offer,
            state=slot.state,
            worker_urls=tuple(each.url for each in model.workers if each.is_ready and slot.state == "loaded"),
            pinned=slot.is_pinned,
            in_use=slot.leases > 0,
            keep_alive_s=slot.idle_limit_s if slot.idle_limit_s < math.inf else None,
            expires_at=round(time.time() + remaining_s, 1) if remaining_s < math.inf else None,
        )


def _not_served(name: str) -> DraftmeshError:
    message = f"The model {name!r:.200} is not served here."
    return DraftmeshError(message, status=404, param="model", code="model_not_found")


def _idle_unload_s(model: Surveyed) -> float:
    """A worker with --train uses its idle time, so by default it unloads only to make room."""
    if model.settings.idle_unload_s is not None:
        return model.settings.idle_unload_s
    return -1 if model.settings.train else DEFAULT_IDLE_UNLOAD_S
