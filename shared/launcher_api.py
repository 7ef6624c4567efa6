"""The protocol between the gateway and the launcher: the part of `up` that loads and unloads models.

The gateway holds one WebSocket, with a JSON message in each frame. It takes a lease on a model for each request, and
the launcher never unloads a model that has a lease. Leases end with the connection, so a gateway that dies leaves
none behind, and the one that replaces it has nothing to recover.
"""

from typing import Literal

import msgspec

from draftmesh.shared.model_task import Task

LAUNCHER = "launcher"
"""The name that the launcher puts in its proofs of the mesh's secret."""
SOCKET_PATH = "/leases"

State = Literal["unloaded", "loading", "loaded", "unloading"]


class Offer(msgspec.Struct, frozen=True, kw_only=True):
    """A model that requests may name, whether or not it is loaded."""

    name: str
    path: str
    """The model's files on this machine. Opening them downloads nothing."""
    task: Task = "generate"
    chat_template: str | None = None
    """The file of --chat-template."""
    engine: tuple[str, ...] = ()
    """The model's external backends, as --engine spells them."""
    weights_id: str | None = None
    """Unknown until the weights have been read once."""
    context: int | None = None
    """The most tokens of a request, whatever else is loaded. None if only a running backend can tell."""
    file_bytes: int = 0
    modified: float = 0.0
    """When the files last changed, in Unix time."""
    memory_bytes: int = 0
    """The part of the memory budget that the model takes while it is loaded."""
    stays: bool = False
    """Whether the model is outside the launcher's policy, and needs no lease.

    That holds for the only named model, which is also the gateway's --model, and for one without workers.
    """
    state: State = "unloaded"
    worker_urls: tuple[str, ...] = ()
    """Empty unless the model is loaded. Each start of a worker has a new port."""
    pinned: bool = False
    """Whether the operator's `keep_alive` holds the model in memory."""
    in_use: bool = False
    keep_alive_s: float | None = None
    """How long the model stays loaded after its last request. None means no limit."""
    expires_at: float | None = None
    """When the model unloads unless a request comes, in Unix time. None while it is in use, or has no limit."""


class Acquire(msgspec.Struct, frozen=True, tag=True):
    """Asks for a lease. The reply comes when the model is loaded."""

    id: int
    model: str
    keep_alive_s: float | None = None
    """Replaces --idle-unload-s until the model unloads. A negative value pins the model."""


class Release(msgspec.Struct, frozen=True, tag=True):
    """Ends the lease of the `Acquire` with this id, or the wait for it. It has no reply."""

    id: int


class Unload(msgspec.Struct, frozen=True, tag=True):
    """Unpins a model, and unloads it as soon as it is idle. If it is idle now, the reply comes when it is gone."""

    id: int
    model: str


class Rescan(msgspec.Struct, frozen=True, tag=True):
    """Asks the launcher to look for models that were pulled or removed."""

    id: int


class Update(msgspec.Struct, frozen=True, tag=True):
    """The first on a connection has every offer. An update comes before any reply that depends on it."""

    names: list[str]
    changed: list[Offer]


class Reply(msgspec.Struct, frozen=True, tag=True):
    id: int
    error: str | None = None
    status: int = 200
    code: str | None = None


Call = Acquire | Release | Unload | Rescan
Event = Update | Reply
