"""The bodies of the corpus routes, which the ingest server serves and the gateway describes."""

from typing import Literal

import msgspec

from draftmesh.shared.store.base import Manifest

Sharing = bool | Literal["keep"] | None
"""Whether an upload asks to share the corpus. None keeps the current sharing for an append, and otherwise unshares."""

JSON_LINES = "application/x-ndjson"
UPLOAD_FORMATS = {
    "application/json": "json",
    JSON_LINES: "json",
    "application/ndjson": "json",
    "application/jsonl": "json",
    "application/jsonlines": "json",
    "application/x-jsonlines": "json",
    "text/csv": "csv",
    "text/tab-separated-values": "tsv",
    "application/vnd.apache.parquet": "parquet",
    "text/html": "html",
    "application/xhtml+xml": "html",
    "application/pdf": "pdf",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "application/rtf": "rtf",
    "text/plain": "text",
    "text/markdown": "text",
}
"""For each `Content-Type`, the --input-format that reads it."""


class CorpusInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A corpus as the API and `draftmesh ingest --json` show it."""

    id: str
    object: str = "corpus"
    version: str
    created: int
    documents: int
    tokens: int
    snapshot_bytes: int
    tokens_sha256: str
    read_only: bool = False
    """Whether the corpus is the operator's and the caller is a tenant, who may not change it."""
    shared: bool = False
    """Whether every tenant may draft from the corpus."""
    active: bool = True
    """False if the corpus is stored but not drafted from."""
    damaged: bool = False
    """Whether the stored snapshot fails its checksum."""
    pending_workers: int | msgspec.UnsetType = msgspec.UNSET
    """Only in an upload's response: how many live workers had not loaded this version when the wait ended."""
    warnings: list[str] | msgspec.UnsetType = msgspec.UNSET
    """Only in an upload's response: a sentence for each part that gave no text, such as a PDF's scanned pages."""

    @classmethod
    def of(cls, manifest: Manifest, tenant: str | None = None) -> "CorpusInfo":
        own = {"id": manifest.key.name, "read_only": tenant not in (None, manifest.key.tenant)}
        return msgspec.convert(own | msgspec.structs.asdict(manifest), cls)


class CorpusList(msgspec.Struct, frozen=True, kw_only=True):
    object: str = "list"
    data: list[CorpusInfo]
    max_upload_bytes: int | msgspec.UnsetType = msgspec.UNSET
    """The size limit of an upload. A browser needs it beforehand, since it sends a whole body before it reads a 413."""


class Deletion(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    object: str = "corpus"
    deleted: bool = True
    pending_workers: int | msgspec.UnsetType = msgspec.UNSET
    """How many live workers still held the corpus when the wait for them ended."""


class CorpusChange(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shared: bool


class Documents(msgspec.Struct, frozen=True):
    """An upload as JSON."""

    documents: list[str]


class SglangUpload(Documents, frozen=True):
    corpus_id: str | None = None


class SglangRemoval(msgspec.Struct, frozen=True):
    corpus_id: str


class SglangAnswer(msgspec.Struct, frozen=True):
    success: bool
    message: str
    corpus_id: str | msgspec.UnsetType = msgspec.UNSET
    loaded_token_count: int | msgspec.UnsetType = msgspec.UNSET
    corpus_token_counts: dict[str, int] | msgspec.UnsetType = msgspec.UNSET
