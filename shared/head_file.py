r"""A trained head's file, in format version 1: safetensors, with a record and a checksum as its metadata.

The file has at most 512 MiB, and its header 64 KiB. `head_arrays.py` defines its arrays.

    Metadata        Value
    format          draftmesh-head
    format_version  1
    record          A `HeadRecord` as JSON
    checksum        XXH3-128, in hex, of `record` and then, for each array by name, "\nNAME DTYPE DIM,DIM\n" and its
                    bytes

Tenants may upload such files, so nothing in one is trusted. The checksum, the record and the arrays' names, shapes and
token ids are checked on import and on every load.
"""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from draftmesh.errors import DraftmeshError
from draftmesh.shared.head_arrays import check_arrays
from draftmesh.shared.model_signature import ModelSignature
from draftmesh.shared.store.files import os_errors, replace_file

FORMAT = "draftmesh-head"
FORMAT_VERSION = "1"
MAX_HEAD_BYTES = 512 << 20
WRONG_MODEL = "head_for_another_model"
"""The error code for an intact head that does not fit the model."""
_MAX_HEADER_BYTES = 1 << 16
_DTYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "uint8": "U8"}
_ARRAY_NAME = re.compile(r"[\w.]{1,64}", re.ASCII)
_YEAR_9999 = 253_370_764_800


class HeadRecord(msgspec.Struct, frozen=True, kw_only=True):
    model: ModelSignature
    hidden_layers: Annotated[tuple[int, ...], msgspec.Meta(min_length=1, max_length=16)]
    """The layers whose input the head reads. -1 is the hidden state after the final norm."""
    training_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**53)]
    hit_rate: Annotated[float, msgspec.Meta(ge=0, le=1)]
    """How often the head's first guess was the model's likeliest token, on held-out text."""
    created: Annotated[int, msgspec.Meta(ge=0, le=_YEAR_9999)] = msgspec.field(default_factory=lambda: int(time.time()))
    """Unix time in seconds."""

    def __post_init__(self) -> None:
        layers = self.hidden_layers
        if len(set(layers)) < len(layers) or not all(-1 <= layer < self.model.layers for layer in layers):
            raise ValueError(f"`hidden_layers` must be distinct layers of the model's {self.model.layers}")


@dataclass(frozen=True, eq=False)
class HeadFile:
    record: HeadRecord
    arrays: Mapping[str, NDArray[Any]]


def write_head(path: Path, head: HeadFile) -> None:
    """Replaces the file atomically. It refuses a head that `read_head` would refuse."""
    record = msgspec.json.encode(head.record, enc_hook=lambda scalar: scalar.item()).decode()
    arrays = {name: np.asarray(array, order="C") for name, array in head.arrays.items()}
    try:
        for name, array in arrays.items():
            _check_kind(name, _DTYPES.get(array.dtype.name, array.dtype.name))
        _checked(record, arrays)
        metadata = {"format": FORMAT, "format_version": FORMAT_VERSION, "record": record}
        content = save(arrays, metadata | {"checksum": _checksum(record, arrays)})
        _check_sizes(len(content), content[:8])
    except (ValueError, msgspec.DecodeError) as error:
        raise DraftmeshError(f"The head cannot be written: {error}.") from None
    with os_errors(f"write {path}"):
        replace_file(path, content, durable=True)


def read_head(path: Path, model: ModelSignature | None = None, *, subject: str | None = None) -> HeadFile:
    """Reads and checks a head, and refuses it unless it fits `model`. Errors call it `subject`, or else by its path."""
    subject = subject or str(path)
    try:
        head = _read(path)
    except OSError as error:
        raise DraftmeshError(f"{subject} cannot be read: {(error.strerror or str(error)).lower()}.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DraftmeshError(f"{subject} is not a usable head: {str(error)[:300]}.") from None
    if model:
        require_fit(head.record, model, subject)
    return head


def require_fit(record: HeadRecord, model: ModelSignature, subject: str) -> None:
    if difference := record.model.difference(model):
        raise DraftmeshError(f"{subject} was trained for another model: {difference}.", code=WRONG_MODEL)


def _read(path: Path) -> HeadFile:
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as start:
        _check_sizes(size, start.read(8))
    try:
        with safe_open(path, "np") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != FORMAT:
                raise ValueError("it is a safetensors file, but `draftmesh train` did not write it")
            if (version := metadata.get("format_version", "")) != FORMAT_VERSION:
                raise ValueError(f"it has format {version[:20]!r} and this release reads format {FORMAT_VERSION}")
            for name in names:
                _check_kind(name, file.get_slice(name).get_dtype())
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"it is damaged or cut short ({error})") from None
    record = metadata.get("record", "")
    if metadata.get("checksum") != _checksum(record, arrays):
        raise ValueError("it is damaged, for its checksum does not match")
    return _checked(record, arrays)


def _check_sizes(size: int, start: bytes) -> None:
    if size > MAX_HEAD_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_HEAD_BYTES:,}")
    if int.from_bytes(start, "little") > _MAX_HEADER_BYTES:
        raise ValueError("it does not begin as a head's file does")


def _check_kind(name: str, dtype: str) -> None:
    if not _ARRAY_NAME.fullmatch(name):
        raise ValueError(f"{name[:64]!r} is not a valid name for an array")
    if dtype not in _DTYPES.values():
        raise ValueError(f"its array {name!r} has the type {dtype}")


def _checked(encoded_record: str, arrays: dict[str, NDArray[Any]]) -> HeadFile:
    record = msgspec.json.decode(encoded_record, type=HeadRecord)
    model = record.model
    check_arrays(arrays, hidden_size=model.hidden_size, layers=len(record.hidden_layers), vocab_size=model.vocab_size)
    return HeadFile(record, arrays)


def _checksum(record: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = xxhash.xxh3_128(record.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {_DTYPES[array.dtype.name]} {','.join(map(str, array.shape))}\n".encode())
        digest.update(array.data)
    return digest.hexdigest()
