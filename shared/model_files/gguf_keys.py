"""Reading and checking the keys that describe a GGUF's architecture."""

import math
from typing import Any, NoReturn, TypeVar

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.base import GgufTensor
from draftmesh.shared.model_files.gguf_header import GgufHeader

Value = TypeVar("Value")


class ArchitectureKeys:
    """Reads the keys of a GGUF's architecture, by names without the architecture's prefix.

    A `default` applies if the key is absent.
    """

    def __init__(self, header: GgufHeader, tensors: dict[str, GgufTensor]) -> None:
        self.header, self.tensors = header, tensors
        self.architecture = header.require("general.architecture", str)
        self._read: set[str] = set()

    def unread(self) -> list[str]:
        """Returns the names of the architecture's keys that the file has but nothing has read."""
        prefix = self._key("")
        names = (key.removeprefix(prefix) for key in self.header.metadata if key.startswith(prefix))
        return [name for name in names if name not in self._read]

    def get(self, name: str, kind: type[Value]) -> Value | None:
        return self.header.get(self._key(name), kind)

    def raw(self, name: str, default: Any = None) -> Any:
        return self.header.metadata.get(self._key(name), default)

    def sizes(self, name: str, layers: int) -> list[int]:
        """Returns a size for each layer, whether the file gives a list or one size for all."""
        value = self._integers(name)
        if isinstance(value, list) and len(value) < layers:
            self.refuse("a list that is shorter than the layers", name)
        return value[:layers] if isinstance(value, list) else [value] * layers

    def size(self, name: str, default: int | None = None) -> int:
        if default and self.raw(name) is None:
            return default
        value = self._integers(name)
        return self.only(name, value if isinstance(value, list) else [value])

    def only(self, name: str, sizes: list[int]) -> int:
        if len(set(sizes)) != 1:
            self.refuse("layers of different sizes", name)
        self._require_positive(name, sizes[0])
        return sizes[0]

    def number(self, name: str, default: float | None = None) -> float:
        value = default if default and self.raw(name) is None else self.header.require(self._key(name), float)
        self._require_positive(name, value)
        return value

    def refuse(self, feature: str, name: str) -> NoReturn:
        raise DraftmeshError(
            f"{self.header.path} uses {feature} ({self._key(name)}), which is not supported in a GGUF."
        )

    def _integers(self, name: str) -> int | list[int]:
        return self.header.require(self._key(name), int | list[int])  # type: ignore[arg-type]

    def _key(self, name: str) -> str:
        """Returns the full key, and marks it as read. Every access goes through here."""
        self._read.add(name)
        return f"{self.architecture}.{name}"

    def _require_positive(self, name: str, value: float) -> None:
        if not 0 < value < math.inf:
            raise DraftmeshError(
                f"{self.header.path} has an invalid value for {self._key(name)!r}: {value} is not a positive number."
            )


def sliding_windows(keys: ArchitectureKeys, config: dict[str, Any], interval: int) -> dict[str, Any]:
    """The keys `sliding_window` and `layer_types`. By default the last of every `interval` layers has no window."""
    layers, name = config["num_hidden_layers"], "attention.sliding_window_pattern"
    if not isinstance(keys.raw(name, interval), int):
        slides = keys.get(name, list[bool]) or []
    else:
        slides = [(layer + 1) % keys.size(name, interval) > 0 for layer in range(layers)]
    if len(slides) < layers:
        keys.refuse("a list that is shorter than the layers", name)
    return {
        "sliding_window": keys.size("attention.sliding_window", config["max_position_embeddings"]),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides[:layers]],
    }
