"""What one tenant can do with its head in the store, whichever command, route or trainer asks for it."""

import asyncio
import uuid
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.shared.head_api import HeadDeletion, HeadInfo, HeadList
from draftmesh.shared.model_signature import ModelSignature
from draftmesh.shared.store.base import (
    HEAD_CHANGED,
    OPERATOR,
    CorpusKey,
    HeadManifest,
    Pointer,
    Store,
    is_shared_with_tenants,
    safe_id,
)
from draftmesh.shared.store.files import file_checksum, os_errors

HEAD_DELETED = "head_deleted"
"""The error code for a publisher that began before the head's last deletion."""
HEAD_SHARED = "head_shared"
"""The error code for a head made from traffic, where it would displace the one that the operator shares."""


def head_key(model_name: str, tenant: str) -> CorpusKey:
    return CorpusKey(model_name=model_name, tenant=tenant, name="head")


def copies_folder(data_path: Path, model_name: str) -> Path:
    """Where the workers of a host keep their copies of heads, each named by its version."""
    return data_path / "heads" / safe_id(model_name)


def head_deleted() -> DraftmeshError:
    message = "The head was deleted after this one was begun, so this one is not published."
    return DraftmeshError(message, status=409, code=HEAD_DELETED)


class TenantHeads:
    def __init__(self, store: Store, model_name: str, tenant: str = OPERATOR) -> None:
        self._store, self._heads = store, store.heads
        self.key = head_key(model_name, tenant)

    async def list(self) -> HeadList:
        """Lists the tenant's own head, and then the operator's if that is shared."""
        pointers = {pointer.key.tenant: pointer for pointer in await self._heads.pointers(self.key.model_name)}
        tenant = self.key.tenant
        manifests = (pointers[owner].manifest for owner in dict.fromkeys([tenant, OPERATOR]) if owner in pointers)
        readable = [each for each in manifests if each and (each.key == self.key or is_shared_with_tenants(each))]
        return HeadList(
            data=[HeadInfo.of(await self._heads.checked(manifest), tenant) for manifest in readable],
            model=self.key.model_name,
            tenant=tenant,
            generation=pointers[tenant].generation if tenant in pointers else "",
        )

    async def download(self, path: Path) -> HeadInfo:
        """Copies the tenant's own head to `path`. A shared head is for drafting only."""
        while True:
            manifest = await self._own()
            try:
                await self._heads.fetch(manifest, path)
                return HeadInfo.of(manifest, self.key.tenant)
            except DraftmeshError:
                if await self._heads.current_version(self.key) == manifest.version:  # Otherwise it was just replaced.
                    raise

    async def publish(
        self,
        path: Path,
        *,
        generation: str,
        replaces: str | None,
        shared: bool = False,
        from_traffic: bool = False,
        uploaded: bool = False,
        subject: str | None = None,
    ) -> HeadInfo:
        """Checks the file, also against the model of the live workers, and makes it the tenant's head in one step.

        It fails if the head has been deleted since `generation`, or is no longer the version `replaces`. The new head
        is shared only if `shared` says so, whatever the old one was. Errors call the file `subject`.
        """
        from draftmesh.shared.head_file import read_head, require_fit  # An idle mesh would pay 14 MB for its numpy.

        if shared:
            self.require_shareable()
        if shared and from_traffic:
            raise DraftmeshError("A head made from traffic is shared only by `draftmesh heads share`.", param="shared")
        record = (await asyncio.to_thread(read_head, path, subject=subject)).record
        # While one model replaces another under the same name, the head need fit only one of them.
        if (models := await self.served_models()) and all(map(record.model.difference, models)):
            require_fit(record, models.pop(), subject or str(path))
        if from_traffic and (old := await self._heads.current(self.key)) and old.shared:
            raise DraftmeshError("The head is shared, so traffic does not replace it.", status=409, code=HEAD_SHARED)
        with os_errors(f"read {path}"):
            size, checksum = await asyncio.to_thread(lambda: (path.stat().st_size, file_checksum(path)))
        manifest = HeadManifest(
            key=self.key,
            version=uuid.uuid4().hex,
            created=record.created,
            snapshot_bytes=size,
            snapshot_checksum=checksum,
            shared=shared,
            training_tokens=record.training_tokens,
            hit_rate=record.hit_rate,
            from_traffic=from_traffic,
            uploaded=uploaded,
        )
        try:
            await self._heads.publish(manifest, path, replaces=replaces, generation=generation)
        except DraftmeshError as error:
            if error.code == HEAD_CHANGED and (await self.pointer()).generation != generation:
                raise head_deleted() from None
            raise
        return HeadInfo.of(manifest, self.key.tenant)

    async def share(self, shared: bool, *, only: str | None = None) -> HeadInfo:
        """Shares the head or stops sharing it, provided that its version is `only` if that is given."""
        self.require_shareable()
        manifest = await self._own()
        if only not in (None, manifest.version) or not (new := await self._heads.update_flags(manifest, shared=shared)):
            raise manifest.lost_race()
        return HeadInfo.of(new, self.key.tenant)

    async def delete(self, *, only: str | None = None) -> HeadDeletion:
        """Deletes the head, if there is one, and begins a new generation.

        That makes every worker delete what it has kept to train this tenant's head, and ends the runs in progress.
        """
        generation = uuid.uuid4().hex
        deleted = await self._heads.delete(self.key, only=only, generation=generation)
        if only and not deleted:
            raise DraftmeshError("The head has changed, so it was not deleted.", status=409, code=HEAD_CHANGED)
        return HeadDeletion(deleted=deleted, generation=generation)

    async def pointer(self) -> Pointer[HeadManifest]:
        return await self._heads.pointer(self.key) or Pointer(self.key, None)

    async def served_models(self) -> set[ModelSignature]:
        """The signatures of the model, from those live workers that have one."""
        return {worker.signature for worker in await self._store.workers(self.key.model_name) if worker.signature}

    def require_shareable(self) -> None:
        if self.key.tenant != OPERATOR:
            raise DraftmeshError("Only the operator's head can be shared or unshared.", status=403, param="shared")

    async def _own(self) -> HeadManifest:
        if not (manifest := await self._heads.current(self.key)):
            raise DraftmeshError("There is no head; `draftmesh train` makes one.", status=404, code="head_not_found")
        return manifest
