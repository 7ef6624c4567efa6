"""Finding a GGUF and reading its header, against the gguf package's reader."""

import shutil

import gguf
import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import FORMATS
from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.ggml_types import GGML_TYPES
from draftmesh.shared.model_files.gguf_header import parse_header, read_header
from tests.harness.gguf import architecture_metadata, convert, write_gguf
from tests.harness.weights import random_weight


@pytest.fixture
def file(tiny_chat_model, tmp_path):
    return convert(tiny_chat_model, tmp_path / "tiny-F32.gguf")


@pytest.fixture
def shards(tiny_chat_model, tmp_path):
    convert(tiny_chat_model, tmp_path / "split.gguf", tensors_per_shard=8)
    return sorted(tmp_path.glob("split-*"))


def refusal(model):
    with pytest.raises(DraftmeshError) as error:
        _ = open_model(str(model), weights=True).config
    return str(error.value)


def test_the_table_of_types_has_all_of_the_gguf_package():
    assert {
        int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()
    }.items() <= GGML_TYPES.items()


def test_the_header_reads_as_in_the_gguf_package(tmp_path):
    rng = np.random.default_rng(0)
    values = {"text": "na\u00efve", "texts": ["", "\U0001f600 b"], "numbers": [-1, 7], "real": 0.25, "flag": True}
    path = write_gguf(tmp_path / "m.gguf", values, {name: random_weight(name, (3, 512), rng) for name in FORMATS})
    header, reader = read_header(path), gguf.GGUFReader(path)
    for key, value in values.items():
        assert header.get(key, type(value)) == reader.fields[key].contents() == value
    assert [(name, t.type, t.shape, t.offset, t.size_bytes) for name, t in header.tensors.items()] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in reader.tensors
    ]


def test_a_file_is_found_by_its_path_its_folder_or_its_first_shard(file, shards, tmp_path):
    whole = open_model(str(file))
    assert len(shards) == 3
    assert open_model(str(shards[0])).gguf_tensors.keys() == whole.gguf_tensors.keys()
    assert open_model(str(shards[0])).config == whole.config
    assert "give --model one of split-00001-of-00003.gguf, tiny-F32.gguf" in refusal(tmp_path)
    for companion in "mmproj-F16.gguf", "._split.gguf":
        shutil.copy(file, tmp_path / companion)
    file.unlink()
    assert open_model(str(tmp_path)).path == shards[0]


def test_a_wrong_missing_or_cut_shard_is_named(shards):
    assert f"is shard 2 of a model; give --model {shards[0].name}" in refusal(shards[1])
    shards[2].write_bytes(shards[2].read_bytes()[:-100])
    assert f"{shards[2]} is cut short" in refusal(shards[0])
    shards[1].unlink()
    assert f"Shard 2 of 3 is missing: there is no file {shards[1]}" in refusal(shards[0])


def test_a_file_cut_anywhere_is_refused(file):
    data = file.read_bytes()
    for end in [*range(4, 200), *range(200, len(data) - 32, 997)]:
        with pytest.raises(DraftmeshError, match="cut short"):
            parse_header(data[:end], file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "GGUF version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:8] + (2**40).to_bytes(8, "little") + data[16:], "counts 1,099,511,627,776 tensors"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "metadata entries"),
    ],
)
def test_what_is_no_whole_gguf_gets_its_cause(file, change, cause):
    file.write_bytes(change(file.read_bytes()))
    assert cause in refusal(file)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    assert refusal("x.gguf") == "There is no file or folder x.gguf; check --model."
    (link := tmp_path / "link.gguf").symlink_to("../blobs/gone")
    assert refusal(str(link)) == f"{link} is a link to ../blobs/gone, which does not exist; check --model."


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "the architecture 'mamba'"),
        ({"llama.expert_count": 8}, "a mixture of experts"),
        ({"llama.rope.scaling.type": "dynamic"}, "the RoPE scaling 'dynamic'"),
        ({"llama.block_count": 2**30}, f"{2**30} layers"),
        ({"llama.feed_forward_length": [100, 200]}, "layers of different sizes"),
        ({"llama.rope.global.freq_base": 1e6}, "could change its answers (llama.rope.global.freq_base)"),
        ({"llama.final_logit_softcapping": 30.0}, "(llama.final_logit_softcapping)"),
        ({"llama.attention.rope_pattern": [True, False]}, "(llama.attention.rope_pattern)"),
        ({"llama.attention.head_dim": 4}, "(llama.attention.head_dim)"),
        ({"llama.block_count": None}, "lacks the metadata 'llama.block_count'"),
        ({"llama.block_count": "two"}, "invalid value for 'llama.block_count'"),
    ],
)
def test_an_architecture_that_we_would_get_wrong_is_refused(tiny_chat_model, tmp_path, changes, cause):
    metadata = architecture_metadata(open_model(str(tiny_chat_model)).config) | changes
    tensors = {"token_embd.weight": random_weight("F32", (4, 72), np.random.default_rng(0))}
    assert cause in refusal(write_gguf(tmp_path / "m.gguf", metadata, tensors))


def test_a_granite_4_without_mamba_layers_may_keep_their_sizes(tiny_chat_model, tmp_path):
    """llama.cpp's converter writes these keys for granite-4.0-micro, whose layers are all attention."""
    config = open_model(str(tiny_chat_model)).config | {"model_type": "granite"}
    sizes = {"conv_kernel": 4, "state_size": 256, "group_count": 1, "inner_size": 5120, "time_step_rank": 128}
    hybrid = {f"granite.ssm.{name}": size for name, size in sizes.items()} | {
        "granite.attention.head_count_kv": [config["num_key_value_heads"]] * config["num_hidden_layers"],
        "granite.expert_count": 0,
        "granite.expert_used_count": 0,
        "granite.expert_shared_feed_forward_length": 8192,
        "granite.rope.scaling.finetuned": True,
    }
    tensors = {"token_embd.weight": random_weight("F32", (4, 72), np.random.default_rng(0))}
    plain = write_gguf(tmp_path / "3.gguf", architecture_metadata(config), tensors)
    fourth = write_gguf(tmp_path / "4.gguf", architecture_metadata(config) | hybrid, tensors)
    assert open_model(str(fourth)).config == open_model(str(plain)).config
