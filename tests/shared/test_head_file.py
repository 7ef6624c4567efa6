"""A head's file: what it keeps, and that nothing damaged or forged gets through."""

import json
import os
import random
import stat
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file, save_file

from draftmesh.errors import DraftmeshError
from draftmesh.shared import head_file
from draftmesh.shared.head_file import WRONG_MODEL, read_head, write_head
from tests.harness.heads import SIGNATURE, head_path, random_head, random_signature

HEAD = random_head()
FLOATS = next(name for name, array in HEAD.arrays.items() if array.dtype.kind == "f")


def by_the_manual(path, arrays=HEAD.arrays, *, record=None, model=None, **metadata):
    """Writes a file as head_file.py describes it, with a right checksum over whatever it is given."""
    fields = json.loads(msgspec.json.encode(HEAD.record))
    text = json.dumps(fields | {"model": fields["model"] | (model or {})} | (record or {}))
    summed = text.encode()
    for name, array in sorted(arrays.items()):
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        summed += f"\n{name} {dtype} {','.join(map(str, array.shape))}\n".encode() + array.tobytes()
    own = {"format": "draftmesh-head", "format_version": "1", "record": text}
    save_file(dict(arrays), path, own | {"checksum": xxhash.xxh3_128_hexdigest(summed)} | metadata)
    return path


def is_same(head):
    def plain(arrays):
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}

    return head.record == HEAD.record and plain(head.arrays) == plain(HEAD.arrays)


def test_a_head_comes_back_whole_and_is_private_safetensors(tmp_path):
    in_columns = {name: np.asfortranarray(array) for name, array in HEAD.arrays.items()}
    record = msgspec.structs.replace(HEAD.record, hit_rate=np.float32(0.5), training_tokens=np.int64(1000))
    write_head(path := tmp_path / "head", replace(HEAD, record=record, arrays=in_columns))
    assert is_same(read_head(path, SIGNATURE))
    assert is_same(replace(HEAD, arrays=load_file(path)))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_manual_describes_the_format(tmp_path):
    assert is_same(read_head(by_the_manual(tmp_path / "head"), SIGNATURE))


def test_no_damage_goes_unnoticed(tmp_path):
    write_head(path := tmp_path / "head", HEAD)
    content, rng, refused = path.read_bytes(), random.Random(0), 0
    header_end = 8 + int.from_bytes(content[:8], "little")
    for trial in range(600):
        damaged, place = bytearray(content), rng.randrange(header_end if trial % 2 else len(content))
        if trial % 5:
            damaged[place] ^= 1 << rng.randrange(8)
        else:
            damaged[place:] = rng.choice([b"", damaged[place:] + b"\0"])
        path.write_bytes(damaged)
        try:
            assert is_same(read_head(path))  # The header's padding means nothing.
        except DraftmeshError as error:
            refused += str(error).startswith(f"{path} is not a usable head: ")
    assert refused > 590


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        ({"format_version": "2"}, "format '2' and this release reads format 1"),
        ({"format": "pt"}, "`draftmesh train` did not write it"),
        ({"checksum": ""}, "checksum does not match"),
        ({"record": {"hidden_layers": [2]}}, "distinct layers of the model's 2"),
        ({"record": {"hidden_layers": [-2]}}, "distinct layers"),
        ({"record": {"hidden_layers": [1, 1]}}, "distinct layers"),
        ({"record": {"hidden_layers": []}}, "hidden_layers"),
        ({"record": {"hit_rate": 1.5}}, "hit_rate"),
        ({"record": {"created": 10**18}}, "created"),
        ({"record": {"note": "x" * 70_000}}, "does not begin as a head's file does"),
        ({"model": {"norms": "AAAA"}}, "finite float16"),
        ({"model": {"norms": "AH4="}}, "finite float16"),
        ({"model": {"hidden_size": -1}}, "hidden_size"),
        ({"arrays": HEAD.arrays | {FLOATS: HEAD.arrays[FLOATS] * np.float16("nan")}}, "not finite"),
        ({"arrays": HEAD.arrays | {FLOATS: HEAD.arrays[FLOATS].astype(np.float64)}}, "has the type F64"),
        ({"arrays": HEAD.arrays | {FLOATS: np.zeros((0, 2**40), np.float16)}}, repr(FLOATS)),
        ({"arrays": HEAD.arrays | {"<b>\n": np.zeros(1, np.int32)}}, "not a valid name"),
    ],
)
def test_a_forgery_with_a_right_checksum_is_refused_with_its_cause(tmp_path, forgery, cause):
    with pytest.raises(DraftmeshError, match=cause):
        read_head(by_the_manual(tmp_path / "head", **forgery))


def test_what_is_no_file_or_too_large_is_refused_unread(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    path = head_path(tmp_path)
    monkeypatch.setattr(head_file, "MAX_HEAD_BYTES", 1000)
    for name, cause in ("pipe", "not a regular file"), ("absent", "no such file"), (path.name, "the limit is 1,000"):
        with pytest.raises(DraftmeshError, match=cause):
            read_head(tmp_path / name)


def test_a_head_that_could_not_be_read_is_not_written(tmp_path):
    content = (path := head_path(tmp_path)).read_bytes()
    with pytest.raises(DraftmeshError, match=r"cannot be written.*not finite"):
        write_head(path, replace(HEAD, arrays=HEAD.arrays | {FLOATS: HEAD.arrays[FLOATS] + np.float16("inf")}))
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (random_signature(tokenizer_fingerprint="cd" * 32), "another tokenizer"),
        (random_signature(hidden_size=32), "hidden size is 64, not 32"),
        (random_signature(layers=3), "number of layers is 2, not 3"),
        (random_signature(vocab_size=99), "vocabulary size is 100, not 99"),
        (random_signature(matrices=b"\0\0"), "other kinds of layers"),
        (random_signature(1), "norms' weights differ"),
        (random_signature(1, norms=SIGNATURE.norms), "matrices differ"),
    ],
)
def test_another_model_is_refused_with_the_cause(tmp_path, other, cause):
    with pytest.raises(DraftmeshError, match=f"trained for another model: .*{cause}") as caught:
        read_head(head_path(tmp_path), other)
    assert caught.value.code == WRONG_MODEL
