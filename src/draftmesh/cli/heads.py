"""`draftmesh heads`: managing trained heads, directly in the store or through a server."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
from cyclopts import App
from rich.console import Console
from rich.table import Column, Table

from draftmesh.cli.listing import Listed, models_to_ask, owner_columns
from draftmesh.cli.store_settings import Settings, StoreOrServerSettings
from draftmesh.client.heads import ServerHeads, open_heads
from draftmesh.errors import DraftmeshError
from draftmesh.shared.head_api import HeadDeletion, HeadInfo, HeadList
from draftmesh.shared.head_file import read_head
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.store.files import os_errors
from draftmesh.shared.store.heads import TenantHeads, copies_folder
from draftmesh.shared.training_folders import TrainingFolders

Result = TypeVar("Result")
Heads = TenantHeads | ServerHeads

_DEFAULTS = StoreOrServerSettings()

heads = App(name="heads", help="List, share, delete, export or import trained heads.")


@heads.command(name="list")
def list_heads(*, settings: Settings = _DEFAULTS, json: bool = False) -> None:
    """Show your head and any that the operator shares. Requests draft from the first.

    Without --model, show those of every model, and in a store those of every tenant.

    Parameters
    ----------
    json
        Print the list as JSON.
    """
    _log_to_stderr()
    rows, listing = asyncio.run(_list(settings))
    if json:
        print(msgspec.json.encode(listing or {"object": "list", "data": [row.as_json() for row in rows]}).decode())
    elif not rows:
        print(f"No head {settings.place}.")
    else:
        sizes = (Column(name, justify="right") for name in ("Training tokens", "Hit rate", "Bytes"))
        owners = owner_columns(rows)
        table = Table(*map(str.title, owners), "Head", *sizes, "Trained (UTC)", "", box=None, pad_edge=False)
        for row in rows:
            head = row.info
            trained = f"{datetime.fromtimestamp(head.created, UTC):%Y-%m-%d %H:%M}"
            notes = {"shared": head.shared, "from traffic": head.from_traffic, "damaged": head.damaged}
            counts = f"{head.training_tokens:,}", f"{head.hit_rate:.1%}", f"{head.bytes:,}"
            table.add_row(*row.cells(owners), head.id, *counts, trained, ", ".join(filter(notes.get, notes)))
        Console(markup=False, emoji=False, width=1000).print(table)


@heads.command
def delete(*, settings: Settings = _DEFAULTS) -> None:
    """Remove your head, and all that was kept to train one, from the store and from the workers."""

    async def delete_everywhere(own: Heads) -> HeadDeletion:
        before, deletion = await own.list(), await own.delete()
        await asyncio.to_thread(_delete_local_files, settings, before, deletion.generation)
        return deletion

    deletion = _run(settings, delete_everywhere)
    kept = "Deleted the head, and what was kept to train it."
    print(kept if deletion.deleted else "There was no head. Deleted what was kept to train one.")
    _report_pending(deletion)


@heads.command
def share(*, settings: Settings = _DEFAULTS) -> None:
    """Let tenants without a head draft from the operator's, and so probe its training text."""
    head = _run(settings, lambda own: own.share(True))
    print("Every tenant without a head of its own now drafts from the operator's.")
    _report_pending(head)


@heads.command
def unshare(*, settings: Settings = _DEFAULTS) -> None:
    """Stop sharing the operator's head."""
    head = _run(settings, lambda own: own.share(False))
    print("Only the operator now drafts from the head.")
    _report_pending(head)


@heads.command
def export(file: Path, /, *, settings: Settings = _DEFAULTS) -> None:
    """Copy your head to a file. It remembers its training text, so only you can read the file.

    Parameters
    ----------
    file
        The file to write.
    """
    _run(settings, lambda own: own.download(file))
    print(f"Wrote {file}.")


@heads.command(name="import")
def import_head(file: Path, /, *, settings: Settings = _DEFAULTS, shared: bool = False) -> None:
    """Replace your head with one from a file, which must have been trained for the same model.

    Parameters
    ----------
    file
        A file that `heads export` wrote.
    shared
        Share the head with every tenant. Otherwise it is private, even if the old one was shared.
    """

    async def publish(own: Heads) -> HeadInfo:
        state = await own.list()
        if isinstance(own, TenantHeads) and not await own.served_models():
            await asyncio.to_thread(_check_against_files, file, settings.model)
        replaces = state.own.version if state.own else None
        head = await own.publish(file, generation=state.generation, replaces=replaces, shared=shared)
        if state.own and state.own.shared and not shared:
            print("The old head was shared, and this one is not; `draftmesh heads share` shares it.", file=sys.stderr)
        return head

    head = _run(settings, publish)
    print(f"Imported a head trained on {head.training_tokens:,} tokens, with a hit rate of {head.hit_rate:.1%}.")
    _report_pending(head)


async def _list(settings: StoreOrServerSettings) -> tuple[list[Listed[HeadInfo]], HeadList | None]:
    """Returns the heads, and their list as the API has it if they are those of one model."""
    rows: list[Listed[HeadInfo]] = []
    if not settings.url and not settings.names_model:
        async with open_store(settings) as store:
            for key in await store.heads.every_key():
                own = (await TenantHeads(store, key.model_name, key.tenant).list()).own
                if own and settings.tenant in (OPERATOR, key.tenant):
                    rows.append(Listed(own, key.model_name, key.tenant))
        return rows, None
    for model in await models_to_ask(settings):
        async with _open(settings, model or settings.model_name) as heads:
            listing = await heads.list()
        rows += [Listed(head, model) for head in listing.data]
    return rows, None if model else listing


def _run(settings: StoreOrServerSettings, action: Callable[[Heads], Awaitable[Result]]) -> Result:
    async def connected() -> Result:
        async with _open(settings, settings.model_name) as own:
            return await action(own)

    _log_to_stderr()
    return asyncio.run(connected())


def _open(settings: StoreOrServerSettings, model: str) -> AbstractAsyncContextManager[Heads]:
    return open_heads(settings, model_name=model, tenant=settings.tenant, url=settings.url, api_key=settings.api_key)


def _log_to_stderr() -> None:
    structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))  # stdout is for the result.


def _delete_local_files(settings: StoreOrServerSettings, before: HeadList, generation: str) -> None:
    """Deletes this host's part, since no worker may be running here to do it."""
    data_path, model = settings.data_path, before.model
    if settings.url:
        TrainingFolders.for_server(data_path, settings.url, settings.api_key, model).sweep_tenant(OPERATOR, generation)
        return
    TrainingFolders(data_path, model).sweep_tenant(settings.tenant, generation)
    if before.own:
        copy = copies_folder(data_path, model) / before.own.version
        with os_errors(f"delete {copy}"):
            copy.unlink(missing_ok=True)


def _check_against_files(file: Path, model: str | None) -> None:
    # These are slow to import, and are needed only when no worker can give the model's signature.
    from draftmesh.services.worker.models.signature import model_signature
    from draftmesh.shared.model_files import open_model

    read_head(file)  # A bad file is refused before any weights are downloaded.
    if not model:
        raise DraftmeshError("No worker is running, so give --model: the head is checked against its weights.")
    read_head(file, model_signature(open_model(model, weights=True)))


def _report_pending(change: HeadInfo | HeadDeletion) -> None:
    if change.pending_workers:
        print(f"Workers that have not followed yet: {change.pending_workers}.", file=sys.stderr)
