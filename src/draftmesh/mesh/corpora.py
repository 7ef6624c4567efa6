"""The corpora that `up --corpus` names: publishing them, retiring those of earlier starts, and watching them."""

import asyncio
import sys
import threading
from functools import partial
from pathlib import Path

from draftmesh.corpus_files.building import private_paths, publish_corpus
from draftmesh.corpus_files.names import named_paths
from draftmesh.corpus_files.watching import Watcher
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.settings import MeshSettings
from draftmesh.shared.corpus_api import CorpusInfo, Sharing
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import HEARTBEAT_TTL_S, normal_name


def publish_corpora(settings: MeshSettings, stop_watching: threading.Event) -> list[threading.Thread]:
    """Publishes each --corpus. With --watch, returns a thread for each, which the caller starts.

    A store that is full or read-only keeps the corpora that it has, and the mesh starts all the same.
    """
    corpora, threads = named_paths(settings.corpus), []
    for name, paths in corpora.items():
        if settings.watch:
            watcher = Watcher(
                paths, settings, private_paths([settings.data_path, *filter(None, [settings.api_keys_file])])
            )
            update = partial(_update, name, paths, settings)
            threads.append(threading.Thread(target=watcher.follow, args=(name, update, stop_watching), daemon=True))
        try:
            _publish(name, paths, settings, settings.shared)
        except DraftmeshError as error:
            if error.status != 503:
                raise
            print(f"The corpus {name!r} could not be updated. {error}", file=sys.stderr)
    asyncio.run(_follow_corpus_flags(settings, set(corpora)))
    return threads


def _publish(name: str, paths: list[Path], settings: MeshSettings, shared: Sharing) -> CorpusInfo:
    private = filter(None, [settings.api_keys_file])
    return publish_corpus(paths, name, settings, settings, shared=shared, from_up=True, private=private)


def _update(name: str, paths: list[Path], settings: MeshSettings) -> None:
    corpus = _publish(name, paths, settings, "keep")
    print(f"Updated the corpus {name!r}: {corpus.tokens:,} tokens.", file=sys.stderr)


async def _follow_corpus_flags(settings: MeshSettings, names: set[str]) -> None:
    """Deactivates the corpora of earlier starts that --corpus no longer names, and applies --shared to the rest."""
    async with open_store(settings) as store:
        manifests = [each for each in (await store.manifests(settings.model_name)).values() if each.from_up]
        is_dropping = any(each.active and normal_name(each.key.name) not in names for each in manifests)
        if is_dropping and await store.workers(settings.model_name):
            await asyncio.sleep(HEARTBEAT_TTL_S)  # By then, a killed run's heartbeats have expired.
            if await store.workers(settings.model_name):
                print("Another run is serving from this store, so its --corpus stays in use.", file=sys.stderr)
                manifests = [each for each in manifests if normal_name(each.key.name) in names]
        for manifest in manifests:
            active = normal_name(name := manifest.key.name) in names
            if (manifest.active, manifest.shared) != (active, active and settings.shared):
                try:
                    await store.update_flags(manifest, active=active, shared=active and settings.shared)
                except DraftmeshError as error:
                    print(f"The corpus {name!r} keeps the settings of an earlier start. {error}", file=sys.stderr)
