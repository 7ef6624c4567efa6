"""Each tenant's learned corpus: its newest outputs, rebuilt in batches.

Each output counts toward the limit as its length plus 16 tokens. An output is left out if the corpus already holds it
or it has only one token. The pause after a build is at least 50 times the build's CPU time. A damaged corpus is
restored from a worker's copy, or else kept aside as `learned-unreadable-…`. Any number of gateways and ingest servers
can add to one corpus.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog
from msgspec.structs import replace

from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.building import document_runs, write_snapshot
from draftmesh.services.ingest.metrics import IngestMetrics
from draftmesh.services.ingest.publishing import scratch_folder
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.shared.learning import MAX_BATCH_TOKENS, Output, Outputs, RecentOutputs
from draftmesh.shared.store.base import CORPUS_CHANGED, LEARNED, CorpusKey, Manifest, Store, lost_race
from draftmesh.shared.tasks import repeating

_CPU_SHARE = 0.02
"""The largest share of one core that rebuilds may use. The model may need the rest."""
_SHUTDOWN_FLUSH_S = 3.0

log = structlog.get_logger()


class LearnedCorpora:
    """Collects outputs, and adds them to each tenant's learned corpus at intervals.

    Every rebuild starts from the corpus in the store, and no copy is kept here. A deleted corpus therefore stays
    deleted, and several ingest servers can add to one corpus.
    """

    def __init__(self, settings: IngestSettings, fingerprint: str, vocab_size: int, metrics: IngestMetrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._fingerprint, self._vocab_size = fingerprint, vocab_size
        self._waiting = RecentOutputs(max(settings.learn_tokens, MAX_BATCH_TOKENS))
        self._cooldown_s = 0.0

    def add(self, batch: Outputs) -> None:
        if batch.tokenizer_fingerprint != self._fingerprint:
            raise DraftmeshError(
                "The ingest server's tokenizer differs from the gateway's; give both the same --model.", status=409
            )
        for tenant, ids in batch.outputs:
            if max(ids, default=0) < self._vocab_size:  # A model may have more rows than its tokenizer has tokens.
                self._waiting.add(tenant, ids)

    def forget(self, tenant: str) -> None:
        self._waiting.remove(self._waiting_for(tenant))

    @asynccontextmanager
    async def rebuilding(self, store: Store) -> AsyncIterator[None]:
        async def rest_and_rebuild() -> None:
            structlog.contextvars.clear_contextvars()  # The loop may have been started by a request, and outlives it.
            rest_s, self._cooldown_s = self._cooldown_s - self._settings.learn_interval_s, 0.0
            await asyncio.sleep(rest_s)
            await self._rebuild_all(store)

        async with repeating("learning", rest_and_rebuild, self._settings.learn_interval_s):
            yield
        with suppress(DraftmeshError, TimeoutError):
            await asyncio.wait_for(self._rebuild_all(store), _SHUTDOWN_FLUSH_S)

    def _waiting_for(self, tenant: str) -> list[Output]:
        return [output for output in self._waiting if output.tenant == tenant]

    async def _rebuild_all(self, store: Store) -> None:
        for tenant in dict.fromkeys(output.tenant for output in self._waiting):
            try:
                await self._rebuild(store, CorpusKey(model_name=self._settings.model_name, tenant=tenant, name=LEARNED))
            except DraftmeshError as error:
                if error.code != CORPUS_CHANGED:  # After a lost race, the outputs stay queued for the next rebuild.
                    raise

    async def _rebuild(self, store: Store, key: CorpusKey) -> None:
        with scratch_folder(self._settings.data_path) as scratch:
            await store.await_restoration(key)
            current = await store.current(key)
            old = await self._open(store, current, scratch / "old") if current else None
            outputs, snapshot = self._waiting_for(key.tenant), scratch / "snapshot"
            if manifest := await asyncio.to_thread(self._build, key, old, outputs, snapshot):
                await store.publish(manifest, snapshot, replaces=current.version if current else None)
                self._metrics.learned_rebuilds.inc()
        self._waiting.remove(outputs)

    async def _open(self, store: Store, manifest: Manifest, path: Path) -> Corpus | None:
        """Opens the stored corpus. If it cannot be read, keeps a copy under another name and returns None."""
        for last_try in False, True:
            try:
                await store.fetch(manifest, path)
                return await asyncio.to_thread(Corpus.open, path, self._fingerprint)
            except DraftmeshError as error:
                if error.status == 503:
                    raise
                if await store.current_version(manifest.key) != manifest.version:
                    raise lost_race(manifest.key) from None
                if last_try:
                    log.warning("cannot read the learned corpus; setting it aside", cause=str(error))
                else:
                    await store.await_restoration(manifest.key)
        await store.fetch(manifest, path, damaged_too=True)
        key = replace(manifest.key, name=f"{LEARNED}-unreadable-{manifest.version[:8]}")
        size = (await asyncio.to_thread(path.stat)).st_size
        aside = replace(manifest, key=key, version=uuid.uuid4().hex, snapshot_bytes=size, active=False)
        if size and not await store.current(key):
            await store.publish(aside, path, replaces=None)
        return None

    def _build(self, key: CorpusKey, old: Corpus | None, outputs: list[Output], snapshot: Path) -> Manifest | None:
        """Writes a snapshot of `old` plus `outputs`, or returns None if `old` already holds all of them."""
        started_s = time.thread_time()
        try:
            kept = RecentOutputs(self._settings.learn_tokens)
            for document in old.iter_documents() if old else ():
                kept.add(key.tenant, document)
            if set(outputs).issubset(kept):
                return None
            for output in outputs:
                kept.add(key.tenant, output.ids)
            runs = document_runs(output.ids for output in kept)
            return write_snapshot(runs, key, self._fingerprint, self._vocab_size, snapshot)
        finally:
            self._cooldown_s += (time.thread_time() - started_s) / _CPU_SHARE
