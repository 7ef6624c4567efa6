"""`draftmesh corpora`: listing, sharing, deleting and exporting, directly in the store or through a server."""

import asyncio
import sys
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import structlog
from cyclopts import App
from rich.console import Console
from rich.table import Column, Table

from draftmesh.cli.listing import Listed, models_to_ask, owner_columns
from draftmesh.cli.store_settings import Settings, StoreOrServerSettings
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.client import call
from draftmesh.services.ingest.publishing import set_shared
from draftmesh.shared.corpus_api import CorpusInfo, CorpusList, Deletion
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import LEARNED, CorpusKey, Store, not_found
from draftmesh.shared.store.files import os_errors
from draftmesh.shared.store.library import corpus_copies_folder, remove_stale_copies

_EXPORT_POLL_S = 1.0

corpora = App(name="corpora", help="List, share, delete or export corpora.")


_DEFAULTS = StoreOrServerSettings()


@corpora.command(name="list")
def list_corpora(*, settings: Settings = _DEFAULTS, json: bool = False) -> None:
    """Show each corpus and its size. Without --model, show those of every model, and in a store those of every tenant.

    Parameters
    ----------
    json
        Print the list as JSON.
    """
    structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))  # stdout is for the list.
    rows = asyncio.run(_list(settings))
    if json:
        print(msgspec.json.encode({"object": "list", "data": [row.as_json() for row in rows]}).decode())
    elif not rows:
        print(f"No corpora {settings.place}.")
    else:
        sizes = (Column(name, justify="right") for name in ("Documents", "Tokens", "Bytes"))
        owners = owner_columns(rows)
        table = Table(*map(str.title, owners), "Name", *sizes, "Changed (UTC)", "", box=None, pad_edge=False)
        for row in rows:
            corpus = row.info
            changed = f"{datetime.fromtimestamp(corpus.created, UTC):%Y-%m-%d %H:%M}"
            notes = {"shared": corpus.shared, "inactive": not corpus.active, "damaged": corpus.damaged}
            counts = map("{:,}".format, (corpus.documents, corpus.tokens, corpus.snapshot_bytes))
            table.add_row(*row.cells(owners), corpus.id, *counts, changed, ", ".join(filter(notes.get, notes)))
        Console(markup=False, emoji=False, width=1000).print(table)  # Wide, so that no name is cut.


@corpora.command
def delete(name: str, /, *, settings: Settings = _DEFAULTS) -> None:
    """Remove a corpus from the store and from the workers.

    Parameters
    ----------
    name
        The corpus's name.
    """
    deletion = asyncio.run(
        _delete(settings, CorpusKey(model_name=settings.model_name, tenant=settings.tenant, name=name))
    )
    print(f"Deleted {name!r}.")
    if deletion.pending_workers:
        print(f"Workers that have not dropped it yet: {deletion.pending_workers}.", file=sys.stderr)


@corpora.command
def share(name: str, /, *, settings: Settings = _DEFAULTS) -> None:
    """Let every tenant draft from one of the operator's corpora, and so probe its text."""
    asyncio.run(_set_shared(settings, name, True))
    print(f"Every tenant now drafts from {name!r}.")


@corpora.command
def unshare(name: str, /, *, settings: Settings = _DEFAULTS) -> None:
    """Stop sharing a corpus, so that only the operator drafts from it."""
    asyncio.run(_set_shared(settings, name, False))
    print(f"Only its owner now drafts from {name!r}.")


@corpora.command
def export(folder: Path, /, *, settings: Settings = _DEFAULTS, watch: bool = False) -> None:
    """Copy the store's snapshots to a folder for a plug-in. Every user of the plug-in's server drafts from them.

    Parameters
    ----------
    folder
        The folder that the plug-in's DRAFTMESH_CORPORA names.
    watch
        Keep running, and update the folder whenever the store changes.
    """
    if settings.url:
        raise DraftmeshError("`corpora export` reads the store itself; give --data-dir or --redis-url, not --url.")
    asyncio.run(_export(settings, folder, watch))


async def _export(settings: StoreOrServerSettings, folder: Path, watch: bool) -> None:
    last_report, model_name = None, settings.model_name
    async with open_store(settings) as store:
        while True:
            try:
                report = f"{folder} holds {await _mirror(store, model_name, settings.tenant, folder) or 'no corpora'}."
            except DraftmeshError as error:
                if not watch:
                    raise
                report = f"{folder} stays as it is. {error}"
            if report != last_report:
                print(last_report := report, flush=True)
            if not watch:
                return
            await asyncio.sleep(_EXPORT_POLL_S)


async def _mirror(store: Store, model_name: str, tenant: str, folder: Path) -> str:
    """Makes the folder match the store, and returns the corpora's names.

    Each file is named after its corpus's version. A file with any other kind of name is never removed.
    """
    manifests = [each for each in await store.corpora(model_name, tenant) if each.active and each.key.name != LEARNED]
    wanted = {folder / f"store-{manifest.version}.sam": manifest for manifest in manifests}
    with os_errors(f"write to {folder}"):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # noqa: ASYNC240
        present = set(folder.glob(f"store-{'[0-9a-f]' * 32}.sam"))  # noqa: ASYNC240
        for path in wanted.keys() - present:
            await store.fetch(wanted[path], path)
        for path in present - wanted.keys():
            path.unlink()
    return ", ".join(repr(manifest.key.name) for manifest in manifests)


async def _set_shared(settings: StoreOrServerSettings, name: str, shared: bool) -> None:
    if settings.url:
        server = {"model_name": settings.model_name, "api_key": settings.api_key}
        await call("PATCH", settings.url, name, answer=CorpusInfo, shared=shared, body=None, **server)
        return
    async with open_store(settings) as store:
        key = CorpusKey(model_name=settings.model_name, tenant=settings.tenant, name=name)
        await set_shared(store, await store.resolved(key), shared)


async def _list(settings: StoreOrServerSettings) -> list[Listed[CorpusInfo]]:
    rows: list[Listed[CorpusInfo]] = []
    if settings.url:
        for model in await models_to_ask(settings):
            name = model or settings.model_name
            listing = await call("GET", settings.url, model_name=name, api_key=settings.api_key, answer=CorpusList)
            rows += [Listed(info, model) for info in listing.data]
        return rows
    async with open_store(settings) as store:
        if settings.names_model:
            manifests = await store.corpora(settings.model_name, settings.tenant)
            return [Listed(CorpusInfo.of(await store.checked(each), settings.tenant)) for each in manifests]
        for model in dict.fromkeys(key.model_name for key in await store.every_key()):
            if settings.tenant:
                manifests = await store.corpora(model, settings.tenant)
            else:
                manifests = [manifest for _, manifest in sorted((await store.manifests(model)).items())]
            for each in manifests:
                info = CorpusInfo.of(await store.checked(each), settings.tenant or None)
                rows.append(Listed(info, model, each.key.tenant))
    return rows


async def _delete(settings: StoreOrServerSettings, key: CorpusKey) -> Deletion:
    if settings.url:
        return await call(
            "DELETE", settings.url, key.name, model_name=key.model_name, api_key=settings.api_key, answer=Deletion
        )
    async with open_store(settings) as store:
        if not await store.delete(key := await store.resolved(key)):
            raise not_found(key.name)
        if not await store.workers(model := key.model_name):
            await remove_stale_copies(store, model, corpus_copies_folder(settings.data_path, model))
    return Deletion(id=key.name)
