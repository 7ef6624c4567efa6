"""Process settings that several commands share. The CLI turns each field into a flag and a DRAFTMESH_* variable."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import msgspec

from draftmesh.errors import DraftmeshError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = TypeVar("Settings", bound="DataclassInstance")
Positive = Annotated[int, msgspec.Meta(ge=1)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]


@dataclass(frozen=True, kw_only=True)
class ListenSettings:
    host: str = "127.0.0.1"
    """Address to listen on."""
    port: Port = 8000
    """Port to listen on; 0 picks a free one."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback although no keys are checked; for a private network."""
    drain_s: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 30.0
    """How long open requests may run on after SIGTERM or Ctrl-C."""
    stall_s: Annotated[float, msgspec.Meta(gt=0)] = 60.0
    """How long a client may send none of its body, or read none of its answer."""
    request_timeout_s: Annotated[float, msgspec.Meta(gt=0)] = 3600.0
    """How long a request may take in all."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str
    """A Hugging Face id (owner/repo, or owner/repo:Q4_K_M for a GGUF), a GGUF file, a folder, or ollama:NAME:TAG."""
    served_model_name: str | None = None
    """The model's name in the API and in the store; --model by default."""
    chat_template: str | None = None
    """A Jinja file to render chats with, in place of the model's own template."""

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    data_dir: str = "~/.local/share/draftmesh"
    """Folder for local files and, without --redis-url, for the store."""
    redis_url: str | None = None
    """Keep the store in this Redis, as redis://:password@host:6379 or redis://host:6379?password_file=PATH."""

    @property
    def data_path(self) -> Path:
        return Path(self.data_dir).expanduser()


@dataclass(frozen=True, kw_only=True)
class ServiceStoreSettings(StoreSettings):
    mesh_secret: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")] | None = field(default=None, repr=False)
    """The secret to use while the store has none and cannot be written. `up` sets it for the services it starts."""


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    draft_tokens: Annotated[int, msgspec.Meta(ge=0, le=255)] = 32
    """The most nodes drafted for a request in one step, root not counted."""
    fixed_draft: bool = False
    """Always draft --draft-tokens nodes and freeze the drafter's learning; for tests."""
    policy: Literal["blend", "recency", "frequency"] = "blend"
    """How the sources are merged into one tree. The last two are SGLang's BFS and PROB."""
    corpus_nodes: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """Nodes that the recency and frequency policies reserve for the corpora; half by default."""
    min_breadth: Annotated[int, msgspec.Meta(ge=1, le=255)] = 1
    """Children that the recency policy gives to the longest match."""
    max_breadth: Annotated[int, msgspec.Meta(ge=1, le=255)] = 10
    """Children that the recency policy gives to the shortest match, and the frequency policy to every match."""
    history_depth: Annotated[int, msgspec.Meta(ge=2, le=256)] = 12
    """The longest path in the trie of recent outputs."""
    history_nodes: Annotated[int, msgspec.Meta(ge=1, le=2_000_000_000)] = 2_000_000
    """Nodes in the trie of recent outputs, at 57 bytes each."""

    def __post_init__(self) -> None:
        if self.min_breadth > self.max_breadth:
            raise DraftmeshError(f"--min-breadth ({self.min_breadth}) is above --max-breadth ({self.max_breadth}).")
        if self.corpus_nodes is not None and self.policy == "blend":
            raise DraftmeshError("--corpus-nodes needs --policy recency or frequency; blend reserves no nodes.")
        if self.corpus_nodes and self.corpus_nodes > self.draft_tokens:
            raise DraftmeshError(f"--corpus-nodes ({self.corpus_nodes}) is above --draft-tokens ({self.draft_tokens}).")
        if self.history_nodes < (least := 4 + 2 * self.history_depth):
            raise DraftmeshError(
                f"--history-nodes must be at least {least} for --history-depth {self.history_depth}, "
                f"not {self.history_nodes}."
            )


def checked(settings: Settings) -> Settings:
    """Enforces the `msgspec.Meta` bounds, which constructors ignore."""
    try:
        return msgspec.convert(asdict(settings), type(settings))
    except msgspec.ValidationError as error:
        problem, name = re.split(r" - at `\$\.(\w+)", str(error))[:2]
        flag = "--" + name.replace("_", "-")
        raise DraftmeshError(f"Invalid value {getattr(settings, name)!r} for {flag}: {problem}.") from None
