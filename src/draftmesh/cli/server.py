"""The server that `batch` and `chat` talk to: the one at --url, or a private mesh that they start."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import structlog
from cyclopts import ArgumentCollection, CoercionError, Group, Parameter, convert

from draftmesh.client.http import Server
from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import Positive, StoreSettings

_FROM_VARIABLES = (
    "device",
    "implementation",
    "instruction_set",
    "kv_cache_gb",
    "memory_gb",
    "max_batch_tokens",
    "max_running",
)
_NOT_WITH_URL = ("--corpus", "--draft-model", "--quantize", "--threads", "--max-model-len", "--chat-template")


def _refuse_flags_without_effect(arguments: ArgumentCollection) -> None:
    """Refuses flags that would be ignored, but only those on the command line.

    Variables and --config apply to every command, so their values may be meant for `up`.
    """
    typed = {each.name for each in arguments if any(token.source == "cli" for token in each.tokens)}
    if not any(each.name == "--url" and each.tokens and each.value for each in arguments):
        if "--api-key" in typed:
            raise DraftmeshError("--api-key is the key for --url; name the server, or leave the key out.")
    elif idle := [flag for flag in _NOT_WITH_URL if flag in typed]:
        raise DraftmeshError(
            f"The server at --url has its own settings, which {' and '.join(idle)} cannot change. "
            "Pass such flags to the server's `draftmesh up`, or leave --url out."
        )
    elif "--data-dir" in typed:
        print("Warning: --data-dir has no effect with --url.", file=sys.stderr)


@Parameter(group=("Parameters", Group(validator=_refuse_flags_without_effect)))
@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str | None = None
    """The model to run: a Hugging Face id, a GGUF file, a folder or ollama:NAME:TAG. With --url, the one to ask for."""
    url: str | None = None
    """The address of a running server to use, instead of starting the model."""
    api_key: str | None = field(default=None, repr=False)
    """The API key of the server at --url."""
    corpus: Annotated[tuple[Path, ...], Parameter(show_default=False)] = ()
    """A file, folder or glob to draft from; repeat the flag for several. Not with --url."""
    draft_model: str | None = None
    """A smaller model to draft with. Not with --url."""
    quantize: Literal["q8_0", "q4_0"] | None = None
    """Round safetensors weights to this type. Not with --url."""
    threads: Positive | None = None
    """Threads for the model. Not with --url."""
    max_model_len: Positive | None = None
    """The most tokens of prompt plus output. Not with --url."""
    chat_template: str | None = None
    """A Jinja file to render chats with, in place of the model's own template. Not with --url."""
    data_dir: str = StoreSettings.data_dir
    """Folder for local files."""

    @property
    def data_path(self) -> Path:
        return Path(self.data_dir).expanduser()

    def check(self) -> None:
        if not (self.model or self.url):
            raise DraftmeshError("Name a model to run, or a server's --url.")
        if self.url and self.quantize:
            raise DraftmeshError("The server at --url has its own weights; leave --quantize out.")


@contextmanager
def serving(settings: ServerSettings) -> Iterator[Server]:
    """Yields the server at --url, or else a private mesh that has a random key and an empty store."""
    if settings.url:
        yield Server(settings.url, settings.api_key)
        return
    # Imported late, since --url needs none of the services.
    from draftmesh.mesh.embedding import in_background, private_data_dir
    from draftmesh.mesh.mesh import Mesh
    from draftmesh.mesh.settings import MeshSettings

    assert settings.model
    structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))  # stdout is for the result.
    with private_data_dir(settings.data_path) as data_dir:
        mesh = Mesh(
            MeshSettings(
                settings.model,
                corpus=settings.corpus,
                draft_model=settings.draft_model,
                quantize=settings.quantize,
                threads=settings.threads,
                max_model_len=settings.max_model_len,
                chat_template=settings.chat_template,
                data_dir=data_dir,
                admin_key=secrets.token_hex(24),
                port=0,
                drain_s=0,
                log_format="warnings",
                **_hardware_variables(get_type_hints(MeshSettings)),
            )
        )
        if sys.stderr.isatty():
            print(f"Loading {settings.model}.", file=sys.stderr)
        mesh.prepare()
        with in_background(mesh):
            yield Server(mesh.url, mesh.settings.admin_key)


def _hardware_variables(types: dict[str, Any]) -> dict[str, Any]:
    """Reads the DRAFTMESH_* variables that describe this machine. The others are meant for the mesh of `up`."""
    values = {}
    for name in _FROM_VARIABLES:
        if text := os.environ.get(variable := f"DRAFTMESH_{name.upper()}"):
            try:
                values[name] = convert(types[name], [text])
            except CoercionError:
                raise DraftmeshError(f"Invalid value {text!r} for {variable}; see `draftmesh up --help-all`.") from None
    return values
