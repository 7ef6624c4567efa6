"""Settings of building a corpus, and of the service that does it on request."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from draftmesh.shared.settings import ListenSettings, ModelSettings, Port, Positive, ServiceStoreSettings, StoreSettings


@dataclass(frozen=True, kw_only=True)
class BuildSettings(ModelSettings, StoreSettings):
    max_corpus_tokens: Positive = 100_000_000
    """Refuse a corpus with more tokens. Building takes up to 64 bytes of memory for each."""
    max_total_corpus_tokens: Positive | None = None
    """Refuse a corpus that takes all of a tenant's corpora together over this many tokens."""


@dataclass(frozen=True, kw_only=True)
class LearnSettings:
    learn_tokens: Annotated[int, msgspec.Meta(ge=1000, le=10_000_000)] = 1_000_000
    """The most tokens in a tenant's learned corpus; the oldest outputs make room."""
    learn_interval_s: Annotated[float, msgspec.Meta(gt=0)] = 5.0
    """The least time between two rebuilds of the learned corpora."""


@dataclass(frozen=True, kw_only=True)
class UploadSettings:
    max_upload_bytes: Positive = 1 << 30
    """Refuse a larger corpus upload."""


@dataclass(frozen=True, kw_only=True)
class IngestSettings(ListenSettings, BuildSettings, ServiceStoreSettings, LearnSettings, UploadSettings):
    model: str = ""
    """The model of requests that name none. The server also takes any model that a gateway offers."""
    port: Port = 8002
    """Port to listen on; 0 picks a free one."""
