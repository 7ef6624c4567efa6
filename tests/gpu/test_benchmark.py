import json

import pytest
import torch

from benchmarks.gpu import TOY_SIZES, Sizes, measure
from benchmarks.gpu_replay import read_recordings, tokenize
from benchmarks.gpu_shapes import SHAPES, TOY


@pytest.fixture
def recordings(tiny_chat_model, tmp_path):
    (tmp_path / "chat").mkdir()
    (tmp_path / "chat/corpus.jsonl").write_text(json.dumps({"text": "Say: yes, yes"}))
    (tmp_path / "chat/requests.jsonl").write_text(json.dumps({"prompt": "Say:", "output": " yes, yes"}))
    tokenize(tmp_path, tmp_path / "recordings", model=str(tiny_chat_model))
    return read_recordings(tmp_path / "recordings")


def test_every_row_is_measured_on_a_toy_shape(recordings, device, dtype):
    rows = {name: result for name, result, _ in measure(TOY, recordings, device, dtype, TOY_SIZES)}
    assert len(rows) == 10
    assert rows["Logits alone, in a tree, in a batch, prefilled"] == "bit-identical"
    assert float(rows["Logits' relative error against float32"]) < 4 * torch.finfo(dtype).eps
    assert "A step with 2.0 nodes, against plain" in rows  # So one step gave all three recorded tokens.


@pytest.mark.gpu
def test_a_real_shape_gives_the_same_bits(recordings):
    device = torch.device("cuda")
    rows = measure(SHAPES["qwen3-0.6b"], recordings, device, torch.bfloat16, Sizes(output=2, repeats=1))
    assert next(result for name, result, _ in rows if name.startswith("Logits alone")) == "bit-identical"
