"""The gateway's flags."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.settings import ListenSettings, ModelSettings, StoreSettings


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    metrics_prefix: Literal["draftmesh_", "vllm:"] = "draftmesh_"
    """What the names in the gateway's /metrics start with; "vllm:" suits dashboards made for vLLM."""
    learn: bool = False
    """Store finished outputs in the corpus "learned", so that all workers draft from each other's work."""


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(ListenSettings, ModelSettings, StoreSettings, ApiSettings):
    ingest_url: Annotated[str, msgspec.Meta(pattern="^https?://.")] | None = None
    """The ingest server that /v1/corpora is relayed to."""

    def __post_init__(self) -> None:
        if self.learn and not self.ingest_url:
            raise DraftmeshError("--learn needs --ingest-url, since the ingest server stores what is learned.")
