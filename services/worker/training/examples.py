"""The rows that a head is trained on, and the files that hold them.

A file is a series of records, each a header and the arrays of one `Example`. Every record has its own checksum and
starts with the same marker, so that a reader finds the next record after a damaged one.
"""

import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

TOP_TOKENS = 8
FORMAT = 1
"""The version of a record. A reader skips the records of other versions."""
FULL, THINNED = ".examples", ".paths"
"""The suffixes of a file with rejected nodes, and of one that has only accepted paths left."""
ALIGNMENT = 64

_HELD_OUT_ONE_IN = 20
_EPSILON = 1e-6
_MARKER = b"\xffDMROWS\xff"
_PREFIX = struct.Struct("<8sQ")  # The marker, and the checksum of all that follows it in the record.
_HEADER = struct.Struct("<IIIIIIQ")  # FORMAT, held_out, rows, layers, hidden size, prompt tokens, id


@dataclass(frozen=True, kw_only=True, eq=False)
class Example:
    """The verified rows of one request. The accepted path comes first, in order, and then the rejected nodes."""

    tokens: NDArray[np.int32]
    """[row]: the token that was fed."""
    parents: NDArray[np.int32]
    """[row]: the row before this one in the text, which has a lower index, or -1."""
    accepted: NDArray[np.bool_]
    """[row]: whether the row lies on the accepted path."""
    states: NDArray[np.float16]
    """[row, layer, hidden size]: the hidden states after the row's token, each `normalized`."""
    top_ids: NDArray[np.int32]
    """[row, TOP_TOKENS]: the model's likeliest next tokens, likeliest first."""
    top_logprobs: NDArray[np.float32]
    """[row, TOP_TOKENS]: their logprobs, from the raw logits."""
    prompt_ids: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    """The tokens before the first row. They are not kept for a mesh's traffic."""
    id: int = 0
    """A hash of what was asked, by which `draftmesh train` knows what it has done already."""
    held_out: bool = False
    """Whether heads are judged by this example, and so never trained on it."""

    @property
    def path_rows(self) -> int:
        return int(np.count_nonzero(self.accepted))

    def without_rejected(self) -> "Example":
        rows = self.path_rows
        return replace(self, **{name: getattr(self, name)[:rows] for name in _ROW_ARRAYS})


_ROW_ARRAYS = ("states", "top_logprobs", "top_ids", "tokens", "parents", "accepted")


def normalized(states: NDArray[np.float32]) -> NDArray[np.float16]:
    """Divides each hidden state by its root mean square, after which every value fits a float16."""
    mean_squares = np.einsum("...i,...i", states, states) / states.shape[-1]
    result: NDArray[np.float16] = (states / np.sqrt(mean_squares + _EPSILON)[..., None]).astype(np.float16)
    return result


def hash_of(*texts: Sequence[int]) -> int:
    """Hashes lists of token ids. Stored examples depend on the result, so it must never change."""
    return xxhash.xxh3_64_intdigest(b"\xff\xff\xff\xff".join(np.asarray(text, "<i4").tobytes() for text in texts))


def is_held_out(text_hash: int) -> bool:
    """The rule is the same in every run, so no earlier head has trained on the text that judges a new one."""
    return text_hash % _HELD_OUT_ONE_IN == 0


def split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Returns the examples to train on, and those that are held out."""
    return [each for each in examples if not each.held_out], [each for each in examples if each.held_out]


def encode(example: Example) -> bytes:
    """Returns the example's record. It must be written at a multiple of `ALIGNMENT`, and its size is one too."""
    sizes = (*example.states.shape, len(example.prompt_ids))
    body = bytearray(_HEADER.pack(FORMAT, example.held_out, *sizes, example.id))
    for name, dtype, _ in _layout(*sizes):
        body += bytes(-(_PREFIX.size + len(body)) % ALIGNMENT) + np.asarray(getattr(example, name), dtype).tobytes()
    body += bytes(-(_PREFIX.size + len(body)) % ALIGNMENT)
    return _PREFIX.pack(_MARKER, xxhash.xxh3_64_intdigest(body)) + body


def example_files(folder: Path) -> list[Path]:
    """Lists the folder's files of examples, oldest first."""
    try:
        return sorted(path for path in folder.iterdir() if path.suffix in (FULL, THINNED))
    except OSError:
        return []


def read_examples(folder: Path) -> list[Example]:
    """Returns the intact examples in a folder, oldest first, as read-only views of the memory-mapped files."""
    return [example for path in example_files(folder) for example in read_file(path)]


def read_file(path: Path, size_bytes: int = 0) -> Iterator[Example]:
    """Yields the examples in a file, or in its first `size_bytes`.

    A file is only ever appended to or removed, so the examples stay valid whatever writers do.
    """
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # The file has just been removed, or is empty.
        return
    end = 0
    while (start := data.find(_MARKER, end)) >= 0:
        end = start + 1
        with suppress(struct.error, ValueError, OverflowError):
            example, end = _decode(data, start)
            yield example


def _decode(data: mmap.mmap, start: int) -> tuple[Example, int]:
    """Returns the example at `start` and the end of its record, or raises if it is damaged."""
    _, checksum = _PREFIX.unpack_from(data, start)
    version, held_out, *sizes, example_id = _HEADER.unpack_from(data, start + _PREFIX.size)
    arrays: dict[str, Any] = {}
    end = start + _aligned(_PREFIX.size + _HEADER.size)
    for name, dtype, shape in _layout(*sizes):
        arrays[name] = np.frombuffer(data, dtype, prod(shape), end).reshape(shape)
        end += _aligned(arrays[name].nbytes)
    if version != FORMAT or xxhash.xxh3_64_intdigest(memoryview(data)[start + _PREFIX.size : end]) != checksum:
        raise ValueError("the record is damaged, or of another version")
    return Example(**arrays, id=example_id, held_out=bool(held_out)), end


def _layout(rows: int, layers: int, hidden_size: int, prompt_tokens: int) -> list[tuple[str, str, tuple[int, ...]]]:
    return [
        ("states", "<f2", (rows, layers, hidden_size)),
        ("top_logprobs", "<f4", (rows, TOP_TOKENS)),
        ("top_ids", "<i4", (rows, TOP_TOKENS)),
        ("tokens", "<i4", (rows,)),
        ("parents", "<i4", (rows,)),
        ("accepted", "?", (rows,)),
        ("prompt_ids", "<i4", (prompt_tokens,)),
    ]


def _aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT
