"""Types that have no kernel: their wider forms, what the user is told, and the types that are refused."""

import gguf
import numpy as np
import pytest
from structlog.testing import capture_logs

from draftmesh.cython_ext.cpu.program import FORMATS
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.select import require_runnable
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.services.worker.weights.base import Weight
from draftmesh.services.worker.weights.widening import KEPT_TYPES, is_loadable, widening_of
from draftmesh.shared.model_files import open_model
from tests.harness.gguf import architecture_metadata, write_gguf
from tests.harness.models import load, prefilled_logits
from tests.harness.weights import random_weight, set_factors

WIDER = {"IQ1_S": "IQ1_M", "TQ1_0": "Q2_K", "TQ2_0": "Q2_K", "NVFP4": "F16"}
TOKENS = list(range(24))
WIDTH, EXPERTS = 256, 3
UP = "blk.0.ffn_up_exps"


def can_dequantize(kind):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


DEQUANTIZABLE = [kind.name for kind in gguf.GGML_QUANT_SIZES if can_dequantize(kind)]


def experts_tensors(format):
    """The tensors of a one-layer Qwen3 MoE whose embedding, attention and experts are in `format`."""
    rng = np.random.default_rng(0)
    matrices = {"token_embd": (32, WIDTH), "blk.0.attn_output": (WIDTH, WIDTH), "blk.0.attn_q": (WIDTH, WIDTH)}
    matrices |= {f"blk.0.attn_{name}": (32, WIDTH) for name in "kv"}
    matrices |= {f"blk.0.ffn_{name}_exps": (EXPERTS, WIDTH, WIDTH) for name in ("gate", "up", "down")}
    norms = {"output_norm": WIDTH, "blk.0.attn_norm": WIDTH, "blk.0.ffn_norm": WIDTH}
    norms |= {"blk.0.attn_q_norm": 32, "blk.0.attn_k_norm": 32}
    tensors = {name: random_weight(format, shape, rng, 0.06) for name, shape in matrices.items()}
    tensors |= {name: Weight.of(np.ones(size, np.float32)) for name, size in norms.items()}
    tensors["blk.0.ffn_gate_inp"] = Weight.of(np.zeros((EXPERTS, WIDTH), np.float32))  # Rounding changes no route.
    return {f"{name}.weight": weight for name, weight in tensors.items()}


def write_experts_model(path, tensors):
    config = {"model_type": "qwen3moe", "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 1, "max_position_embeddings": 64}
    experts = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
    metadata = architecture_metadata(config) | {f"qwen3moe.{key}": value for key, value in experts.items()}
    return write_gguf(path, metadata, tensors)


def logits_of(path, tensors):
    return prefilled_logits(load(write_experts_model(path, tensors)), TOKENS)


def test_the_types_that_are_widened_are_those_without_a_kernel():
    assert all(map(is_loadable, DEQUANTIZABLE))
    assert set(DEQUANTIZABLE) >= {*FORMATS, *WIDER}
    assert not any(map(widening_of, FORMATS))


@pytest.mark.parametrize("format", [format for format in DEQUANTIZABLE if format.startswith("IQ") or format in WIDER])
def test_a_type_serves_as_an_embedding_a_matrix_and_experts(tmp_path, format):
    tensors = experts_tensors(format)
    expected = logits_of(tmp_path / "floats.gguf", {name: Weight.of(each.values()) for name, each in tensors.items()})
    error = np.linalg.norm(logits_of(tmp_path / "m.gguf", tensors) - expected) / np.linalg.norm(expected)
    assert error < 0.04  # Activations are rounded to int8.


@pytest.mark.parametrize(("format", "wider"), WIDER.items())
def test_widening_changes_no_value(format, wider):
    rng = np.random.default_rng(1)
    weight = random_weight(format, (2, 300, 512), rng)  # It has more values than one chunk.
    blocks = weight.blocks.reshape(-1, widening_of(format).source.block_bytes)
    if format == "NVFP4":
        blocks[:, :4] = rng.integers(0, 256, (len(blocks), 4))
    else:  # The factors have every exponent, and include subnormals.
        set_factors(format, blocks, (rng.integers(0, 0x7C00, (len(blocks), 1), np.uint16) | 0x8000).view(np.float16))
    widened = widening_of(format).apply(weight)
    assert (widened.format, widened.shape) == (wider, weight.shape)
    assert np.array_equal(widened.values(), weight.values())


@pytest.mark.parametrize(("format", "levels"), [("Q1_0", [-1, 1]), ("Q2_0", [-1, 0, 1, 2])])
def test_codes_of_one_or_two_bits_are_widened_even_if_the_gguf_package_lacks_them(format, levels):
    rng, width = np.random.default_rng(2), len(levels) // 2
    factors, codes = rng.normal(size=(6, 1)).astype(np.float16), rng.integers(0, len(levels), (6, 128 // width))
    packed = np.packbits(codes[..., None] >> np.arange(width) & 1, bitorder="little").reshape(6, 16)
    weight = Weight(format, (2, codes.size // 2), np.hstack([factors.view(np.uint8), packed]).reshape(2, -1))
    assert np.array_equal(
        widening_of(format).apply(weight).values().ravel(), (factors * np.take(levels, codes)).ravel()
    )


def test_nvfp4_is_multiplied_by_the_scale_of_its_matrix_or_expert(tmp_path):
    tensors = experts_tensors("NVFP4")
    scales = {"blk.0.attn_v": np.float32([0.3]), UP: np.float32([0.7, 1.9, 1.1])}
    stored = tensors | {f"{UP}.input_scale": Weight.of(np.float32([5, 5, 5]))}
    for name, scale in scales.items():
        stored[f"{name}.scale"] = Weight.of(scale)
        values = tensors[f"{name}.weight"].values()
        tensors[f"{name}.weight"] = Weight.of(values * (scale[:, None, None] if name == UP else scale))
    assert np.array_equal(logits_of(tmp_path / "a.gguf", stored), logits_of(tmp_path / "b.gguf", tensors))


def test_the_log_says_what_widening_costs(tmp_path):
    tensors = experts_tensors("Q8_0") | {f"{UP}.weight": Weight("TQ1_0", (), np.zeros((64, 512, 54), np.uint8))}
    files = open_model(str(write_experts_model(tmp_path / "m.gguf", tensors)))
    with capture_logs() as logs:
        open_weights(files)
    assert [(line["type"], line["widened_to"], line["file_mb"], line["memory_mb"]) for line in logs] == [
        ("TQ1_0", "Q2_K", 1.8, 2.8)
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_header_alone_decides_whether_a_type_is_refused(tmp_path, device):
    settings, tensors = EngineSettings(device=device), experts_tensors("TQ2_0")
    require_runnable(open_model(str(write_experts_model(tmp_path / "a.gguf", tensors))), settings)
    tensors[f"{UP}.weight"] = Weight("Q8_K", (), np.zeros((EXPERTS, WIDTH, 292), np.uint8))
    with pytest.raises(DraftmeshError, match=f"{UP}.weight as Q8_K, which is not supported"):
        require_runnable(open_model(str(write_experts_model(tmp_path / "b.gguf", tensors))), settings)


def test_the_types_that_are_kept_are_those_with_a_kernel():
    assert set(FORMATS) == KEPT_TYPES
