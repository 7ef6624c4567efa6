"""`/v1/heads`: listing, importing, exporting, sharing and deleting the caller's trained head."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec
import structlog
from aiohttp import web
from msgspec.structs import replace

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import uploads
from draftmesh.services.ingest.corpora import CORPORA, await_workers
from draftmesh.services.ingest.preconditions import Preconditions
from draftmesh.shared.head_api import HEAD_CONTENT_PATH, HEAD_TYPE, HEADS_PATH, OWN_HEAD_PATH, HeadChange, HeadInfo
from draftmesh.shared.responses import json_response
from draftmesh.shared.store.base import OPERATOR, HeadManifest, Pointer, is_shared_with_tenants
from draftmesh.shared.store.heads import TenantHeads, copies_folder, head_deleted
from draftmesh.shared.store.library import remove_stale_copies
from draftmesh.shared.tenants import tenant_from
from draftmesh.shared.training_folders import TrainingFolders
from draftmesh.shared.wire import WorkerInfo

_CHUNK_BYTES = 1 << 20

log = structlog.get_logger()
routes = web.RouteTableDef()


@routes.get(HEADS_PATH)
async def list_heads(request: web.Request) -> web.Response:
    return json_response(await (await _heads_of(request)).list())


@routes.put(OWN_HEAD_PATH)
async def put(request: web.Request) -> web.Response:
    """Whatever can be refused without the body is refused before it is read."""
    corpora, heads = request.app[CORPORA], await _heads_of(request)
    if request.content_type != HEAD_TYPE or request.headers.get("Content-Encoding", "identity") != "identity":
        raise DraftmeshError(f"Send the head's file as it is, with the Content-Type {HEAD_TYPE}.", status=415)
    if (shared := request.query.get("shared", "false")) not in ("true", "false"):
        raise DraftmeshError("The query parameter `shared` must be true or false.", param="shared")
    if shared == "true":
        heads.require_shareable()
    old = await heads.pointer()
    if request.query.get("generation", old.generation) != old.generation:
        raise head_deleted()
    _expected_version(request, old)
    if not await heads.served_models():
        message = "No worker is running that can check the head against the model; try again when one is."
        raise DraftmeshError(message, status=503)
    async with corpora.upload_slot() as scratch:
        await _receive(request, scratch / "head", corpora.settings.max_upload_bytes)
        async with corpora.building:  # Checking a head takes as much memory as its file.
            head = await heads.publish(
                scratch / "head",
                generation=old.generation,
                replaces=old.manifest.version if old.manifest else None,
                shared=shared == "true",
                uploaded=True,
                subject="The upload",
            )
    log.info("head published", tenant=heads.key.tenant, version=head.version)
    return _with_etag(replace(head, pending_workers=await _until_followed(request, heads)))


@routes.get(HEAD_CONTENT_PATH)
async def content(request: web.Request) -> web.StreamResponse:
    heads = await _heads_of(request)
    async with request.app[CORPORA].upload_slot() as scratch:
        head = await heads.download(scratch / "head")
        if heads.key.tenant != OPERATOR and not head.uploaded:
            raise DraftmeshError(
                "A head holds a part of the model's weights, so only the operator can export one trained here.",
                status=403,
            )
        response = web.StreamResponse(headers={"Content-Type": HEAD_TYPE})
        response.content_length, response.etag = head.bytes, head.version
        await response.prepare(request)
        with (scratch / "head").open("rb") as file:
            while request.method != "HEAD" and (chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES)):
                await response.write(chunk)
        await response.write_eof()
    return response


@routes.patch(OWN_HEAD_PATH)
async def change(request: web.Request) -> web.Response:
    heads = await _heads_of(request)
    try:
        body = msgspec.json.decode(await request.read(), type=HeadChange)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f'Send {{"shared": true}} or false: {error}.') from None
    head = await heads.share(body.shared, only=_expected_version(request, await heads.pointer()))
    return _with_etag(replace(head, pending_workers=await _until_followed(request, heads)))


@routes.delete(OWN_HEAD_PATH)
async def delete(request: web.Request) -> web.Response:
    heads = await _heads_of(request)
    deletion = await heads.delete(only=_expected_version(request, await heads.pointer()))
    log.info("head deleted", tenant=heads.key.tenant)

    def has_deleted(worker: WorkerInfo, now: Pointer[HeadManifest]) -> bool:
        return now.generation in (worker.head_deletions or ())

    pending = await _until_followed(request, heads, has_deleted)
    corpora, model = request.app[CORPORA], heads.key.model_name
    if not await corpora.store.workers(model):  # An unloaded model has no worker to delete this host's files.
        data_path = corpora.settings.data_path
        if deletion.deleted:  # Otherwise the store may just have lost its data, which the copies would restore.
            await remove_stale_copies(corpora.store.heads, model, copies_folder(data_path, model))
        await asyncio.to_thread(TrainingFolders(data_path, model).sweep_tenant, heads.key.tenant, deletion.generation)
    return json_response(replace(deletion, pending_workers=pending))


async def _receive(request: web.Request, path: Path, max_upload_bytes: int) -> None:
    from draftmesh.shared.head_file import MAX_HEAD_BYTES  # An idle mesh would pay 14 MB for its numpy.

    try:
        await uploads.save(request, path, limit := min(MAX_HEAD_BYTES, max_upload_bytes))
    except DraftmeshError as error:
        if error.status != 413:
            raise
        source = "--max-upload-bytes" if limit < MAX_HEAD_BYTES else "any head"
        raise DraftmeshError(f"The upload is over the {limit:,} bytes of {source}.", status=413) from None


async def _heads_of(request: web.Request) -> TenantHeads:
    corpora = request.app[CORPORA]
    return TenantHeads(corpora.store, (await corpora.models.of(request)).name, tenant_from(request.headers))


def _expected_version(request: web.Request, pointer: Pointer[HeadManifest]) -> str | None:
    """Checks the request's preconditions. If it has any, returns the version that they were checked against."""
    if not (preconditions := Preconditions.of(request.headers)):
        return None
    preconditions.check(pointer.key, pointer.manifest, subject="The head")
    return pointer.manifest.version if pointer.manifest else None


def _holds(worker: WorkerInfo, now: Pointer[HeadManifest]) -> bool:
    if not (head := now.manifest):
        return True
    is_shared = head.version in worker.shared_versions
    return head.version in worker.head_versions and is_shared == is_shared_with_tenants(head)


async def _until_followed(
    request: web.Request, heads: TenantHeads, follows: Callable[[WorkerInfo, Pointer[HeadManifest]], bool] = _holds
) -> int | msgspec.UnsetType:
    """Waits for the workers to catch up with the head's pointer, which a later request may move on meanwhile."""

    async def count_pending() -> int:
        now, workers = await heads.pointer(), await request.app[CORPORA].store.workers(heads.key.model_name)
        return sum(worker.head_deletions is not None and not follows(worker, now) for worker in workers)

    return await await_workers(count_pending)


def _with_etag(head: HeadInfo) -> web.Response:
    response = json_response(head)
    response.etag = head.version
    return response
