"""Ollama's store of models, which is only ever read.

It has a manifest at manifests/HOST/NAMESPACE/MODEL/TAG for each name. A manifest lists layers, which lie in blobs/.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from draftmesh.errors import DraftmeshError

Shape = TypeVar("Shape")

PREFIX = "ollama:"
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
"""Where the service that Ollama installs on Linux keeps its models."""
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(
    r"(?:(?:(?:https?://)?(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?",
    re.ASCII,
)


class Layer(msgspec.Struct, frozen=True, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256[:-][0-9a-fA-F]{64}\Z")]
    size: int

    @property
    def kind(self) -> str:
        """Such as "model", "template" or "params"."""
        return self.media_type.removeprefix("application/vnd.ollama.image.")


class _Contents(msgspec.Struct):
    config: Layer
    layers: list[Layer] | None = None


class Manifest:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = _name_of(path)
        self._repair = f"`ollama pull {self.name.removeprefix(PREFIX)}`, or creating it again, repairs that"
        contents = self._decode(self._read(path), _Contents, "manifest")
        self.config, self.layers = contents.config, contents.layers or []

    def of_kind(self, *kinds: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind in kinds]

    def blob(self, layer: Layer) -> Path:
        path = self.path.parents[4] / "blobs" / layer.digest.replace(":", "-")
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise DraftmeshError(f"{self.name} lacks its blob {path}; {self._repair}.") from None
        except OSError as error:
            raise _unreadable(path, error) from None
        if size != layer.size:
            raise DraftmeshError(f"The blob {path} of {self.name} has {size} bytes, not {layer.size}; {self._repair}.")
        return path

    def text(self, layer: Layer) -> str:
        return self._read(self.blob(layer)).decode(errors="replace")

    def json(self, layer: Layer, shape: type[Shape]) -> Shape:
        what = "configuration" if layer is self.config else f"layer {layer.kind!r}"
        return self._decode(self._read(self.blob(layer)), shape, what)

    def _read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise _unreadable(path, error) from None

    def _decode(self, data: bytes, shape: type[Shape], what: str) -> Shape:
        try:
            return msgspec.json.decode(data, type=shape)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DraftmeshError(f"The {what} of {self.name} is damaged or not supported: {error}.") from None


def is_manifest(path: Path) -> bool:
    """Whether a file is a manifest. Services are given its path in place of the name, as for every other model."""
    if path.parts[-5:-4] != ("manifests",):
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) != b"GGUF"
    return True


def find_manifest(name: str) -> Path:
    """Finds `ollama:[[HOST/]NAMESPACE/]MODEL[:TAG]`. As in Ollama, case does not matter."""
    if not (match := _NAME.fullmatch(name.removeprefix(PREFIX))):
        raise DraftmeshError(f"{name!r} does not name a model of Ollama; write {PREFIX}NAME:TAG, as in `ollama list`.")
    parts = match["host"] or _HOST, match["namespace"] or _NAMESPACE, match["model"], match["tag"] or _TAG
    wanted, others, problem = "/".join(parts).lower(), [], None
    for store in stores():
        try:
            if (path := store.joinpath("manifests", *parts)).is_file():
                return path
        except OSError as error:
            problem = _unreadable(store, error)
            continue
        for path in _manifests_in(store):
            if "/".join(path.parts[-4:]).lower() == wanted:
                return path
            others.append(_name_of(path))
    close = get_close_matches(name, others, 3)
    advice = f"Did you mean {' or '.join(close)}?" if close else "Set OLLAMA_MODELS if its store is elsewhere."
    raise problem or DraftmeshError(f"Ollama has no model {name!r} in {' or '.join(map(str, stores()))}. {advice}")


def manifests() -> dict[str, Path]:
    """Every readable model's manifest, by the name that --model takes."""
    return {_name_of(path): path for store in reversed(stores()) for path in _manifests_in(store)}


def stores() -> list[Path]:
    # Ollama strips spaces and quotes from its variables.
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(given).expanduser().absolute()]
    return [Path("~/.ollama/models").expanduser(), SERVICE_STORE]


def _manifests_in(store: Path) -> Iterator[Path]:
    with suppress(OSError):
        paths = sorted(store.glob("manifests/*/*/*/*"))
        yield from (path for path in paths if _NAME.fullmatch(_name_of(path).removeprefix(PREFIX)) and path.is_file())


def _name_of(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    owner = f"{host}/{namespace}/" if host != _HOST else f"{namespace}/" if namespace != _NAMESPACE else ""
    return f"{PREFIX}{owner}{model}:{tag}"


def _unreadable(path: Path, error: OSError) -> DraftmeshError:
    advice = " If Ollama runs as a service, join its group: `sudo usermod -aG ollama $USER`, and log in again."
    return DraftmeshError(
        f"Cannot read {path} of Ollama's store: {str(error.strerror).lower()}."
        + (advice if isinstance(error, PermissionError) else "")
    )
