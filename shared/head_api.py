"""The bodies of the head routes, which the ingest server serves and the gateway describes."""

from typing import Literal

import msgspec

from draftmesh.shared.store.base import HeadManifest

HEADS_PATH = "/v1/heads"
OWN_HEAD_PATH = f"{HEADS_PATH}/own"
HEAD_CONTENT_PATH = f"{OWN_HEAD_PATH}/content"
HEAD_TYPE = "application/octet-stream"


class HeadInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A trained head as the API and `draftmesh heads list --json` show it."""

    id: Literal["own", "operator"]
    """The caller's head, or the one that the operator shares with the caller."""
    object: str = "head"
    version: str
    created: int
    training_tokens: int
    hit_rate: float
    """How often the head's first guess was the model's likeliest token, on held-out text."""
    bytes: int
    shared: bool = False
    """Whether every tenant without a head of its own drafts from this one."""
    from_traffic: bool = False
    """Whether `up --train` made the head."""
    uploaded: bool = False
    """Whether the head came through the API. A tenant can download only such a head."""
    damaged: bool = False
    """Whether the stored file fails its checksum."""
    pending_workers: int | msgspec.UnsetType = msgspec.UNSET
    """Only in the response to a change: how many live workers had not applied it when the wait ended."""

    @classmethod
    def of(cls, manifest: HeadManifest, tenant: str) -> "HeadInfo":
        own = {"id": "own" if manifest.key.tenant == tenant else "operator", "bytes": manifest.snapshot_bytes}
        return msgspec.convert(own | msgspec.structs.asdict(manifest), cls)


class HeadList(msgspec.Struct, frozen=True, kw_only=True):
    object: str = "list"
    data: list[HeadInfo]
    """The caller drafts from the first."""
    model: str
    tenant: str
    """The caller. The operator's name is empty."""
    generation: str
    """Changes whenever the caller's head is deleted. It is empty until then."""

    @property
    def own(self) -> HeadInfo | None:
        return next((head for head in self.data if head.id == "own"), None)


class HeadDeletion(msgspec.Struct, frozen=True, kw_only=True):
    id: str = "own"
    object: str = "head"
    deleted: bool
    """Whether there was a head. What was kept to train one is deleted either way."""
    generation: str
    pending_workers: int | msgspec.UnsetType = msgspec.UNSET
    """How many live workers had not deleted their files when the wait for them ended."""


class HeadChange(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shared: bool
