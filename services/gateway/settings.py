"""The gateway's flags."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.external_backends import parse_backends
from draftmesh.shared.settings import ListenSettings, ModelSettings, Positive, ServiceStoreSettings

_NEED_MODEL = ("served_model_name", "chat_template", "engine", "worker_url", "weights_id", "only_model")


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    metrics_prefix: Literal["draftmesh_", "vllm:"] = "draftmesh_"
    """What the names in the gateway's /metrics start with; "vllm:" suits dashboards made for vLLM."""
    learn: bool = False
    """Store finished outputs in the corpus "learned", so that all workers draft from each other's work."""
    request_log: str | None = None
    """Add every prompt and its answer to this file, for `draftmesh replay`. Only its owner can read it."""
    api_keys_file: str | None = None
    """A file with a tenant and its API key on each line, reread when it changes. All but the probes then need a key."""
    admin_key: str | None = field(default=None, repr=False)
    """The operator's key, which may also flush caches. Prefer the variable: any user can read a command line."""
    cors_origin: tuple[str, ...] = ()
    """An origin whose pages may call the API, beside those on loopback: https://app.example.com, or * for all."""
    allowed_host: tuple[str, ...] = ()
    """A name that requests may have as their Host, beside localhost and addresses; for a proxy."""
    routing: Literal["prefix", "round-robin"] = "prefix"
    """How a request finds its backend: by cached prefix and load, or in turn, for comparison."""
    engine: tuple[str, ...] = ()
    """An external backend, as sglang=URL or vllm=URL[,events=ENDPOINT[,replay=ENDPOINT]]; repeat it for several."""
    ollama_truncate: bool = False
    """Let Ollama's routes cut a text or a chat that is too long although the request does not ask, as Ollama does."""
    max_requests: Positive = 4096
    """The most requests that the gateway has open at once; further ones get a 429."""

    @property
    def has_keys(self) -> bool:
        return self.api_keys_file is not None or self.admin_key is not None


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(ListenSettings, ModelSettings, ServiceStoreSettings, ApiSettings):
    model: str = ""
    """The model of requests that name none. Other models are offered for as long as they have workers."""
    only_model: bool = False
    """Offer --model alone, whatever other workers the store has."""
    launcher_url: Annotated[str, msgspec.Meta(pattern="^https?://.")] | None = None
    """The part of `up` that loads and unloads models. `up` sets it for the gateway that it starts."""
    ingest_url: Annotated[str, msgspec.Meta(pattern="^https?://.")] | None = None
    """The ingest server that /v1/corpora is relayed to."""
    kv_index_url: Annotated[str, msgspec.Meta(pattern="^https?://.")] | None = None
    """The kv-index that knows which backend holds a prompt. Without it, requests go by load alone."""

    cache_dir: str | None = None
    """The workers' --cache-dir on this host, so that /flush_cache also erases the models that are not loaded."""

    worker_url: tuple[Annotated[str, msgspec.Meta(pattern="^https?://.")], ...] = ()
    """A worker to use even while the store cannot list it, by the URL that it logs. Repeat the flag for several."""
    weights_id: str | None = None
    """Use only workers that log this identity of their weights; by default, that of the first one found."""

    def __post_init__(self) -> None:
        parse_backends(self.engine)
        if not self.model and (name := next((name for name in _NEED_MODEL if getattr(self, name)), None)):
            raise DraftmeshError(f"--{name.replace('_', '-')} applies to the gateway's own model, so give --model too.")
        for flag, values in (("--cors-origin", self.cors_origin), ("--allowed-host", self.allowed_host)):
            if spaced := [value for value in values if " " in value]:
                raise DraftmeshError(f"{flag} takes one value without spaces, not {spaced[0]!r}; repeat the flag.")
        if self.learn and not self.ingest_url:
            raise DraftmeshError("--learn needs --ingest-url, since the ingest server stores what is learned.")

    def for_model(self, name: str, source: str) -> "GatewaySettings":
        """Returns the settings for another model, without the flags that apply only to the gateway's own."""
        own: dict[str, Any] = {flag: getattr(GatewaySettings, flag) for flag in _NEED_MODEL}
        own |= {"model": source, "served_model_name": name}
        return replace(self, **own)
