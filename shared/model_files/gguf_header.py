"""The header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader makes numpy arrays for every string, which takes seconds and hundreds of megabytes for a
vocabulary. This one checks each count against the file before it loops or allocates.
"""

import math
import mmap
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.base import GgufTensor
from draftmesh.shared.model_files.ggml_types import GGML_TYPES

Value = TypeVar("Value")

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
# These limits are far above any real model's needs. Without them, a damaged count in a large file could cost minutes
# and gigabytes.
_MAX_HEADER_BYTES = 128 << 20
_MAX_COUNT = 1 << 22
_FIRST_READ_BYTES = 1 << 20

_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MIN_ENTRY_BYTES, _MIN_TENSOR_BYTES = 13, 24


@dataclass(frozen=True)
class _PackedArray:
    """An array in the file's own encoding.

    It is unpacked on demand, since a vocabulary then takes several times the memory.
    """

    item_type: int
    count: int
    data: bytes

    def unpack(self) -> list[Any]:
        data = self.data
        if self.item_type != _STRING:
            return list(struct.unpack(f"<{self.count}{_NUMBER_FORMATS[self.item_type]}", data))
        strings, end, length_at = [], 0, _LENGTH.unpack_from
        for _ in range(self.count):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode())
        return strings


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    metadata: dict[str, object]
    """Read the values with `get` or `require`, which unpack arrays and check types."""
    tensors: dict[str, GgufTensor]

    def get(self, key: str, kind: type[Value]) -> Value | None:
        return self.require(key, kind) if key in self.metadata else None

    def require(self, key: str, kind: type[Value]) -> Value:
        if key not in self.metadata:
            raise DraftmeshError(f"{self.path} lacks the metadata {key!r}.")
        value = self.metadata[key]
        try:
            return msgspec.convert(value.unpack() if isinstance(value, _PackedArray) else value, kind)
        except (msgspec.ValidationError, UnicodeDecodeError) as error:
            raise DraftmeshError(f"{self.path} has an invalid value for {key!r}: {error}.") from None


def read_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            if not file.read(1):  # An empty file cannot be mapped.
                raise DraftmeshError(f"{path} is empty; download it again.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return parse_header(data, path)
    except OSError as error:
        raise DraftmeshError(f"Cannot read {path}: {error.strerror}.") from None


def parse_header(data: bytes | mmap.mmap, path: Path) -> GgufHeader:
    """Parses the header from `data`, which is the whole file."""
    return _Parser(data, len(data), path).header()


def parse_header_from_start(read: Callable[[int, int], bytes], file_bytes: int, path: Path) -> GgufHeader:
    """Parses the header of a remote file, whose byte ranges `read` fetches.

    A header does not state its length, so more is fetched until it parses.
    """
    data = b""
    while True:
        end = min(max(_FIRST_READ_BYTES, 2 * len(data)), file_bytes)
        if len(data := data + read(len(data), end)) < end:
            raise DraftmeshError(f"{path} ended after {len(data):,} of its {file_bytes:,} bytes; try again.")
        with suppress(_NeedsMoreError):
            return _Parser(data, file_bytes, path).header()


class _NeedsMoreError(Exception):
    """The header goes on past the bytes that the parser was given."""


class _Parser:
    def __init__(self, data: bytes | mmap.mmap, file_bytes: int, path: Path) -> None:
        self._data = data
        self._file_bytes = file_bytes
        self._path = path
        self._position = 0
        self._limit = min(len(data), _MAX_HEADER_BYTES)

    def header(self) -> GgufHeader:
        self._check_format()
        tensor_count = self._count("tensors", _MIN_TENSOR_BYTES)
        metadata: dict[str, object] = {}
        for _ in range(self._count("metadata entries", _MIN_ENTRY_BYTES)):
            if (key := self._string()) in metadata:
                raise self._damaged(f"the metadata {key[:80]!r} appears twice")
            metadata[key] = self._value()
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is not a power of two")
        return GgufHeader(self._path, metadata, self._tensors(tensor_count, alignment))

    def _check_format(self) -> None:
        if self._data[:23] == b"version https://git-lfs":
            raise DraftmeshError(f"{self._path} is a Git LFS pointer, not the model; run `git lfs pull`.")
        if self._data[:4] != b"GGUF":
            raise DraftmeshError(f"{self._path} is not a GGUF file; --model takes one, a folder or a Hugging Face id.")
        self._position = 4
        version = self._take(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise DraftmeshError(f"{self._path} is a big-endian GGUF file, and only little-endian ones can be read.")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise DraftmeshError(f"{self._path} has GGUF version {number}, and only versions 2 and 3 can be read.")

    def _tensors(self, count: int, alignment: int) -> dict[str, GgufTensor]:
        entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(count):
            if (name := self._string()) in entries:
                raise self._damaged(f"the tensor {name[:80]!r} appears twice")
            if not 1 <= (dimensions := self._number("I")) <= _MAX_DIMENSIONS:
                raise self._damaged(f"the tensor {name[:80]!r} has {dimensions} dimensions")
            shape = tuple(self._number("Q") for _ in range(dimensions))[::-1]
            entries[name] = shape, self._number("I"), self._number("Q")
        data_start = -(-self._position // alignment) * alignment

        tensors = {}
        for name, (shape, type_id, offset) in entries.items():
            label = f"the tensor {name[:80]!r}"
            if not (kind := GGML_TYPES.get(type_id)):
                raise DraftmeshError(f"{self._path} stores {label} in the unknown ggml type {type_id}.")
            if shape[-1] % kind.block_elements:
                raise self._damaged(f"{label} has rows of {shape[-1]}, which are not whole {kind.name} blocks")
            if offset % alignment:
                raise self._damaged(f"{label} is not aligned to {alignment} bytes")
            size_bytes = math.prod(shape) // kind.block_elements * kind.block_bytes
            tensors[name] = GgufTensor(
                path=self._path, offset=data_start + offset, size_bytes=size_bytes, type=kind.name, shape=shape
            )
        if (end := max((t.offset + t.size_bytes for t in tensors.values()), default=0)) > self._file_bytes:
            raise self._cut(f"its tensors need {end:,} bytes")
        return tensors

    def _value(self) -> object:
        value_type = self._number("I")
        if value_type == _STRING:
            return self._string()
        if value_type != _ARRAY:
            return self._number(self._number_format(value_type))
        item_type = self._number("I")
        if item_type != _STRING:
            item_bytes = struct.calcsize("<" + self._number_format(item_type))
            count = self._count("numbers in an array", item_bytes)
            return _PackedArray(item_type, count, self._take(count * item_bytes))
        count = self._count("strings in an array", _LENGTH.size)
        data, end, last_start, length_at = self._data, self._position, self._limit - 8, _LENGTH.unpack_from
        for _ in range(count):
            if end > last_start:
                raise self._overrun(end + 8)
            end += 8 + length_at(data, end)[0]
        return _PackedArray(item_type, count, self._take(end - self._position))

    def _number_format(self, value_type: int) -> str:
        if value_type not in _NUMBER_FORMATS:
            raise self._damaged(f"its metadata has a value of the unsupported type {value_type}")
        return _NUMBER_FORMATS[value_type]

    def _count(self, what: str, min_item_bytes: int) -> int:
        count: int = self._number("Q")
        if count * min_item_bytes > self._file_bytes - self._position:
            raise self._cut(f"its header counts {count:,} {what}")
        if count > _MAX_COUNT:
            raise self._damaged(f"its header counts {count:,} {what}")
        return count

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _take(self, size_bytes: int) -> bytes:
        start, self._position = self._position, self._position + size_bytes
        if self._position > self._limit:
            raise self._overrun(self._position)
        return self._data[start : self._position]

    def _overrun(self, end: int) -> Exception:
        if end > self._file_bytes:
            return self._cut(f"its header needs at least {end:,} bytes")
        if end <= _MAX_HEADER_BYTES:
            return _NeedsMoreError()
        return self._damaged(f"its header is longer than {_MAX_HEADER_BYTES >> 20} MiB")

    def _cut(self, claim: str) -> DraftmeshError:
        size = f"the file has {self._file_bytes:,} bytes"
        return DraftmeshError(f"{self._path} is cut short or damaged: {claim}, but {size}; download it again.")

    def _damaged(self, problem: str) -> DraftmeshError:
        return DraftmeshError(f"{self._path} is damaged: {problem}.")
