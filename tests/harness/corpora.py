"""Records for tests that talk to a store."""

import uuid

from draftmesh.shared.store.base import CorpusKey, Manifest
from draftmesh.shared.store.files import file_checksum
from draftmesh.shared.wire import WorkerInfo

MODEL = "org/model"
FINGERPRINT = "ab" * 32


def worker_info(url="http://127.0.0.1:1", model_name=MODEL, **fields):
    sizes = {"max_model_len": 64, "vocab_size": 100, "page_size": 16, "total_pages": 4}
    return WorkerInfo(
        url=url, model_name=model_name, tokenizer_fingerprint=FINGERPRINT, fingerprint="cpu", **sizes, **fields
    )


def manifest_of(snapshot, name="docs", *, tenant="", model_name=MODEL, fingerprint=FINGERPRINT, **flags):
    return Manifest(
        key=CorpusKey(model_name=model_name, tenant=tenant, name=name),
        version=uuid.uuid4().hex,
        created=0,
        documents=1,
        tokens=1,
        tokens_sha256="",
        tokenizer_fingerprint=fingerprint,
        snapshot_bytes=snapshot.stat().st_size,
        snapshot_checksum=file_checksum(snapshot),
        **flags,
    )


async def publish(store, snapshot, name="docs", **fields):
    manifest = manifest_of(snapshot, name, **fields)
    await store.publish(manifest, snapshot, replaces=await store.current_version(manifest.key))
    return manifest
