"""Settings of building a corpus, and of the service that does it on request."""

from dataclasses import dataclass

from draftmesh.shared.settings import ListenSettings, ModelSettings, Port, Positive, StoreSettings


@dataclass(frozen=True, kw_only=True)
class BuildSettings(ModelSettings, StoreSettings):
    max_corpus_tokens: Positive = 100_000_000
    """Refuse a corpus with more tokens. Building takes up to 64 bytes of memory for each."""


@dataclass(frozen=True, kw_only=True)
class IngestSettings(ListenSettings, BuildSettings):
    port: Port = 8002
    """Port to listen on; 0 picks a free one."""
    max_upload_bytes: Positive = 1 << 30
    """Refuse a larger corpus upload."""
