"""Which models are in memory. The policy has no clock and does no I/O; the launcher carries out its decisions."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from draftmesh.shared.launcher_api import State

RETRY_EVICTION_S = 60.0
"""For this long after a failed load, a model evicts no other to try again. A broken model would keep them all out."""

Ticket = Hashable
"""Identifies one request's lease, or its wait for one."""


@dataclass
class Slot:
    """One model's place in the policy."""

    needs: Counter[str]
    """How much of each resource, such as memory or a GPU, the model takes from the start of its load to its end."""
    idle_unload_s: float
    state: State = "unloaded"
    leases: int = 0
    keep_alive_s: float | None = None
    """The operator's replacement for `idle_unload_s`, which lasts until the model unloads."""
    used_s: float = -math.inf
    """When the model finished loading, or a lease on it last began or ended."""
    granted_s: float = -math.inf
    failed_s: float = -math.inf

    @property
    def is_pinned(self) -> bool:
        return self.keep_alive_s is not None and self.keep_alive_s < 0

    @property
    def idle_limit_s(self) -> float:
        limit_s = self.idle_unload_s if self.keep_alive_s is None else self.keep_alive_s
        return math.inf if limit_s < 0 else limit_s

    @property
    def expires_s(self) -> float:
        return self.used_s + self.idle_limit_s if self.state == "loaded" and not self.leases else math.inf


class _Request(NamedTuple):
    model: str
    keep_alive_s: float | None


@dataclass
class Decisions:
    grant: list[Ticket] = field(default_factory=list)
    refuse: dict[Ticket, list[str]] = field(default_factory=dict)
    """For each ticket, the pinned models that leave it no room. The list is empty if its model failed to load."""
    load: list[str] = field(default_factory=list)
    unload: dict[str, str | None] = field(default_factory=dict)
    """For each model, the one that it makes room for, or None if it has been idle for long enough."""


class Policy:
    """Report each event, then call `decide`.

    Requests for a loaded model go ahead at once. The others are served in order: the first that finds no room picks
    the least recently used models, which take no new requests and unload when their open ones end. So a model that
    is always busy cannot keep another out, and no answer is cut short.
    """

    def __init__(self, *, firm_pins: bool) -> None:
        """A pinned model never unloads for being idle. Without `firm_pins`, it is the last to make room."""
        self._firm_pins = firm_pins
        self.slots: dict[str, Slot] = {}
        """A slot may be added at any time, and replaced or removed while `is_unused`."""
        self.capacity = Counter[str]()
        """How much there is of each resource. It may only grow."""
        self._waiting: dict[Ticket, _Request] = {}
        self._leases: dict[Ticket, str] = {}
        self._decisions = Decisions()

    def is_unused(self, model: str) -> bool:
        return self.slots[model].state == "unloaded" and self._is_idle(model)

    def next_expiry_s(self) -> float:
        return min((slot.expires_s for slot in self.slots.values()), default=math.inf)

    def acquire(self, ticket: Ticket, model: str, keep_alive_s: float | None = None) -> None:
        """The model must fit the capacity when it is alone."""
        self._waiting[ticket] = _Request(model, keep_alive_s)

    def release(self, ticket: Ticket, now_s: float) -> None:
        """Ends a lease or the wait for one. A ticket that was refused is ignored."""
        self._waiting.pop(ticket, None)
        if (model := self._leases.pop(ticket, None)) is not None:
            self.slots[model].leases -= 1
            self.slots[model].used_s = now_s

    def expire(self, model: str) -> None:
        """Unpins the model, and has it unload as soon as it is idle."""
        if self.slots[model].state in ("loading", "loaded"):
            self.slots[model].keep_alive_s = 0

    def loaded(self, model: str, now_s: float) -> None:
        """All that wait for the model share this load. Strict order would swap two models for every request."""
        slot = self.slots[model]
        slot.state, slot.used_s, slot.failed_s = "loaded", now_s, -math.inf
        for ticket in self._waiting_for(model):
            self._grant(ticket, now_s)

    def restarting(self, model: str) -> None:
        """The model's workers have died, and are being started again. New requests wait for them."""
        self.slots[model].state = "loading"

    def failed(self, model: str, now_s: float) -> None:
        """The model could not be loaded, and its processes have ended."""
        self.unloaded(model)
        self.slots[model].failed_s = now_s
        for ticket in self._waiting_for(model):
            self._refuse(ticket, [])

    def unloaded(self, model: str) -> None:
        self.slots[model].state, self.slots[model].keep_alive_s = "unloaded", None

    def decide(self, now_s: float) -> Decisions:
        spare = self.capacity - self._needs(self._in("loading", "loaded", "unloading"))
        victims: list[str] | None = None
        blocked: set[str] = set()
        for ticket, (model, _) in list(self._waiting.items()):
            slot = self.slots[model]
            if slot.state == "loaded" and model not in (victims or ()):
                self._grant(ticket, now_s)
            elif slot.state in ("loading", "loaded") or model in blocked:
                continue
            elif slot.state == "unloaded" and slot.needs <= spare:
                slot.state = "loading"
                spare -= slot.needs
                self._decisions.load.append(model)
            elif not slot.needs <= self.capacity - self._needs(pinned := self._immovable()):
                self._refuse(ticket, pinned)
            elif now_s < slot.failed_s + RETRY_EVICTION_S:
                self._refuse(ticket, [])
            else:
                blocked.add(model)
                if victims is None:
                    victims = self._make_room(model)
                    # Later requests may load only into what this one will leave over.
                    spare &= self._room_without(victims) - slot.needs
        for model, slot in self.slots.items():
            if slot.expires_s <= now_s:
                self._unload(model, None)
        decisions, self._decisions = self._decisions, Decisions()
        return decisions

    def _make_room(self, model: str) -> list[str]:
        """Returns the models that have to go, and unloads those of them that are idle."""

        def recency(name: str) -> tuple[bool, bool, float]:
            # A busy victim gets no new lease, so by this measure it stays the first choice until it has drained.
            slot, is_busy = self.slots[name], not self._is_idle(name)
            return slot.is_pinned, is_busy, slot.granted_s if is_busy else slot.used_s

        needs = self.slots[model].needs
        victims = sorted((name for name in self._in("loading", "loaded") if name not in self._immovable()), key=recency)
        for spared in victims[::-1]:
            if needs <= self._room_without(fewer := [name for name in victims if name != spared]):
                victims = fewer
        for victim in victims:
            slot = self.slots[victim]
            if not slot.leases and (slot.state == "loaded" or self._is_idle(victim)):
                self._unload(victim, model)
        return victims

    def _room_without(self, victims: list[str]) -> Counter[str]:
        return self.capacity - self._needs(name for name in self._in("loading", "loaded") if name not in victims)

    def _grant(self, ticket: Ticket, now_s: float) -> None:
        model, keep_alive_s = self._waiting.pop(ticket)
        slot = self.slots[model]
        self._leases[ticket] = model
        slot.leases += 1
        slot.used_s = slot.granted_s = now_s
        if keep_alive_s is not None:
            slot.keep_alive_s = keep_alive_s
        self._decisions.grant.append(ticket)

    def _refuse(self, ticket: Ticket, pinned: list[str]) -> None:
        del self._waiting[ticket]
        self._decisions.refuse[ticket] = pinned

    def _unload(self, model: str, successor: str | None) -> None:
        self.slots[model].state = "unloading"
        self._decisions.unload[model] = successor

    def _is_idle(self, model: str) -> bool:
        return not self.slots[model].leases and not self._waiting_for(model)

    def _waiting_for(self, model: str) -> list[Ticket]:
        return [ticket for ticket, request in self._waiting.items() if request.model == model]

    def _in(self, *states: State) -> list[str]:
        return [name for name, slot in self.slots.items() if slot.state in states]

    def _immovable(self) -> list[str]:
        return [name for name, slot in self.slots.items() if slot.is_pinned and self._firm_pins]

    def _needs(self, models: Iterable[str]) -> Counter[str]:
        return sum((self.slots[name].needs for name in models), Counter[str]())
