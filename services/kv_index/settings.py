"""kv-index's flags."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.kv_index.feed import Feed
from draftmesh.shared.settings import ListenSettings, Port, StoreSettings


@dataclass(frozen=True, kw_only=True)
class BlockIndexSettings:
    block_size: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 16
    """Tokens in a block of kv-index, the unit of a score. It need not be any backend's page size."""
    tier_weight: tuple[str, ...] = ()
    """The weight of a block on a storage tier, as disk=0.3; by default 1 for gpu, 0.8 for cpu and 0.5 for others."""
    max_index_bytes: Annotated[int, msgspec.Meta(ge=1 << 20, le=1 << 40)] = 1 << 30
    """The most memory that kv-index's index takes."""
    max_frame_bytes: Annotated[int, msgspec.Meta(ge=1024, le=1 << 30)] = 64 << 20
    """A backend that sends a larger batch of KV events is disconnected, and then connected again."""

    @property
    def tier_weights(self) -> dict[str, float]:
        weights = {}
        for text in self.tier_weight:
            tier, _, weight = text.partition("=")
            try:
                weights[tier.strip()] = float(weight)
            except ValueError:
                raise DraftmeshError(f"Invalid value {text!r} for --tier-weight: expected TIER=NUMBER.") from None
        return weights


@dataclass(frozen=True, kw_only=True)
class KvIndexSettings(ListenSettings, StoreSettings, BlockIndexSettings):
    port: Port = 8003
    """Port to listen on; 0 picks a free one."""
    model: str | None = None
    """Follow only the workers of this model, and not all that the store lists. The model itself is not loaded."""
    served_model_name: str | None = None
    """The model's name in the API and in the store; --model by default."""
    connect: tuple[str, ...] = ()
    """A backend's event endpoint, then any of ,replay=ENDPOINT ,pod=HOST:PORT ,model=NAME ,ranks=N and
    ,duplicates=count. Repeat the flag for several."""
    bind: tuple[str, ...] = ()
    """A ZeroMQ endpoint that backends connect to, such as `tcp://10.0.0.1:5557`. Repeat the flag for several."""
    replay_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    """The port on which the backends that connect to --bind replay their events."""
    count_duplicates: bool = False
    """For backends that connect to --bind: hold a page that was stored twice until it has been removed twice."""

    def __post_init__(self) -> None:
        if not self.bind and (self.replay_port or self.count_duplicates):
            raise DraftmeshError(
                "--replay-port and --count-duplicates need --bind; with --connect, add replay= or duplicates=count."
            )

    @property
    def model_name(self) -> str | None:
        return self.served_model_name or self.model

    @property
    def feeds(self) -> list[Feed]:
        return list(dict.fromkeys(map(Feed.parse, self.connect)))
