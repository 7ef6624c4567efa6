"""The server that `batch` and `chat` talk to: the one at --url, or a mesh of their own."""

import os
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from cyclopts import ArgumentCollection, Group, Parameter

from draftmesh.cli.lifeline import LIFELINE
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.publishing import scratch_folder
from draftmesh.shared.settings import Positive, StoreSettings

_INHERITED = ("DEVICE", "IMPLEMENTATION", "INSTRUCTION_SET", "KV_CACHE_GB", "MAX_BATCH_TOKENS", "MAX_RUNNING")
_NOT_WITH_URL = ("--corpus", "--draft-model", "--quantize", "--threads", "--max-model-len")


def _refuse_flags_without_effect(arguments: ArgumentCollection) -> None:
    """Only the command line counts. Variables and --config serve every command, and may be meant for `up`."""
    typed = {each.name for each in arguments if any(token.source == "cli" for token in each.tokens)}
    if not any(each.name == "--url" and each.tokens and each.value for each in arguments):
        if "--api-key" in typed:
            raise DraftmeshError("--api-key is the key for --url; name the server, or leave the key out.")
    elif idle := [flag for flag in _NOT_WITH_URL if flag in typed]:
        raise DraftmeshError(
            f"The server at --url has its own settings, which {' and '.join(idle)} cannot change. "
            "Give that to the server's `draftmesh up`, or leave --url out."
        )
    elif "--data-dir" in typed:
        print("Warning: --data-dir has no effect with --url.", file=sys.stderr)


@Parameter(group=("Parameters", Group(validator=_refuse_flags_without_effect)))
@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str | None = None
    """The model to run: a Hugging Face id, a GGUF file or a folder. With --url, the one to ask for."""
    url: str | None = None
    """Use this running server."""
    api_key: str | None = field(default=None, repr=False)
    """The key for --url."""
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
    data_dir: str = StoreSettings.data_dir
    """Folder for local files."""

    @property
    def flags_of_up(self) -> list[str]:
        names = "draft_model", "quantize", "threads", "max_model_len"
        given = [(name, getattr(self, name)) for name in names] + [("corpus", path) for path in self.corpus]
        return [f"--{name.replace('_', '-')}={value}" for name, value in given if value]

    def check(self) -> None:
        if not (self.model or self.url):
            raise DraftmeshError("Name a model to run, or a server's --url.")
        if self.url and self.quantize:
            raise DraftmeshError("The server at --url has its own weights; leave --quantize out.")


class Server(NamedTuple):
    url: str
    api_key: str | None


@contextmanager
def serving(settings: ServerSettings) -> Iterator[Server]:
    """A mesh of its own has a random key and an empty store, so that it stays apart from any that `up` runs."""
    if settings.url:
        yield Server(settings.url, settings.api_key)
        return
    key, inherited = secrets.token_hex(24), {f"DRAFTMESH_{name}" for name in _INHERITED}
    variables = {name: value for name, value in os.environ.items() if name in inherited or "DRAFTMESH_" not in name}
    with scratch_folder(Path(settings.data_dir).expanduser()) as store:
        flags = [f"--model={settings.model}", f"--data-dir={store}", "--port=0", "--drain-s=0", "--log-format=warnings"]
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "draftmesh", "up", *flags, *settings.flags_of_up],
            env=variables | {LIFELINE: "1", "DRAFTMESH_ADMIN_KEY": key},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is this process's to interpret.
        ) as mesh:
            assert mesh.stdout
            try:
                if not (url := next(filter(None, (re.search(r"curl (\S+)/v1/", line) for line in mesh.stdout)), None)):
                    sys.exit(1)  # It has printed its own error.
                yield Server(url[1], key)
            finally:
                mesh.terminate()
                mesh.wait()
