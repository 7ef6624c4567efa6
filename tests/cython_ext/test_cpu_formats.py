"""Each type of weight, through the embedding and linear kernels, against the gguf package and plain numpy."""

import gguf
import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import (
    COLUMNS,
    FORMATS,
    GRID_FORMATS,
    Grid,
    Matrix,
    Program,
    Rows,
    instruction_sets,
)
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.cpu.weights import Arena, grid_of, pack
from draftmesh.services.worker.weights.base import Weight
from tests.harness.weights import random_weight, set_factors

OUTPUTS, INPUTS = 45, 768
# How far the codes of a type reach from their middle, if activations leave room to add them.
CODE_REACH = {"Q2_K": 2, "Q3_K": 4, "Q4_K": 8, "IQ3_S": 15, "Q5_K": 16, "Q6_K": 32}

pytestmark = pytest.mark.parametrize("instruction_set", instruction_sets())


def run(instruction_set, weight, rows, record):
    """What the operations of `record` leave in the `Rows` that it returns, for the tokens 0, 1, 2..."""
    program = Program(instruction_set, 2, same_sums=True)
    out = record(program, pack([weight], None, Arena(), program.lanes, 2))
    batch = Batch(1)
    batch.add([0] * rows, 0, range(rows), outputs=rows)
    program.run(batch, 0, len(program))
    return out.array.reshape(rows, -1)[:, : out.width]


def embedded(instruction_set, weight):
    rows = weight.shape[0]

    def record(program, matrix):
        program.embed(matrix, out := Rows(np.zeros((rows, INPUTS // COLUMNS, COLUMNS), np.float32), INPUTS, False))
        return out

    return run(instruction_set, weight, rows, record)


def product(instruction_set, weight, x, refined=None):
    def record(program, matrix):
        if refined is not None:
            program.refine(refined.astype(np.int32))
        blocks = np.ascontiguousarray(x.reshape(len(x), -1, COLUMNS).swapaxes(0, 1))
        source = Rows(blocks.swapaxes(0, 1), x.shape[1], False)
        program.linear(source, matrix, out := Rows(np.zeros((len(x), 2, COLUMNS), np.float32), OUTPUTS, False))
        return out

    return run(instruction_set, weight, len(x), record)


def in_int8(x, format):
    limit = 127 - CODE_REACH.get(format, 0)
    groups = x.reshape(len(x), -1, 32)
    most = np.maximum(np.abs(groups).max(axis=2, keepdims=True), np.float32(1e-30))
    return (np.rint(groups * (limit / most)) * (most / limit).astype(np.float64)).reshape(x.shape)


def assert_right_product(instruction_set, weight, x):
    seen, values = in_int8(x, weight.format) if weight.is_quantized else x, weight.values().astype(np.float64)
    bound = 1e-6 * np.abs(seen) @ np.abs(values).T
    result = product(instruction_set, weight, x)
    assert (np.abs(result - seen @ values.T) <= bound).all()
    return result


@pytest.mark.parametrize("format", FORMATS)
def test_packing_loses_nothing(instruction_set, format):
    weight = random_weight(format, (OUTPUTS, INPUTS), np.random.default_rng(0))
    assert np.array_equal(embedded(instruction_set, weight), weight.values().astype(np.float32))


@pytest.mark.parametrize("format", ["Q8_0", "Q4_1", "Q4_K", "Q6_K", "IQ2_S"])
def test_refined_rows_are_nearly_exact_in_any_batch_and_change_no_other_row(instruction_set, format):
    random = np.random.default_rng(7)
    weight, x = random_weight(format, (OUTPUTS, INPUTS), random), random.standard_normal((200, INPUTS), np.float32)
    exact, plain = x @ weight.values().astype(np.float64).T, product(instruction_set, weight, x)
    refined = product(instruction_set, weight, x, np.ones(len(x)))
    assert np.linalg.norm(refined - exact) < np.linalg.norm(plain - exact) / 100
    for rows in 1, 7, 30, 200:
        marks = (random.random(rows) < 0.1) | (np.arange(rows) == rows - 1)
        expected = np.where(marks[:, None], refined[:rows], plain[:rows])
        assert np.array_equal(product(instruction_set, weight, x[:rows], marks), expected)


@pytest.mark.parametrize("format", GRID_FORMATS)
def test_a_type_with_a_grid_keeps_its_size_and_has_every_entry(instruction_set, format):
    weight = random_weight(format, (16 * COLUMNS, INPUTS), np.random.default_rng(6))
    lanes = Program(instruction_set, 1, same_sums=True).lanes
    assert pack([weight], None, Arena(), lanes, 1).size_bytes == weight.blocks.nbytes
    # Each entry of even the largest grid occurs about 24 times.
    assert np.array_equal(embedded(instruction_set, weight), weight.values())


def test_a_matrix_needs_the_grid_of_its_type(instruction_set):
    lanes = Program(instruction_set, 1, same_sums=True).lanes
    for grid in None, grid_of("IQ2_XXS"):
        with pytest.raises(ValueError, match="needs that type's grid"):
            Matrix("IQ2_S", 4, 256, None, lanes, lambda size: np.zeros(size, np.uint8), grid)
    with pytest.raises(ValueError, match="do not fit a grid of IQ2_S"):
        Grid("IQ2_S", np.zeros((256, 8), np.uint8))


def test_every_exponent_of_mxfp4_is_read(instruction_set):
    weight = random_weight("MXFP4", (OUTPUTS, INPUTS), np.random.default_rng(0))
    weight.blocks[:, ::17] = np.arange(OUTPUTS * INPUTS // 32).reshape(OUTPUTS, -1) % 252
    assert np.array_equal(embedded(instruction_set, weight), weight.values())


def test_every_float16_is_read(instruction_set):
    for sign in (0, 0x8000):
        halves = (np.arange(OUTPUTS * INPUTS, dtype=np.uint16) % 0x8000 | sign).view(np.float16).reshape(OUTPUTS, -1)
        assert np.array_equal(embedded(instruction_set, Weight.of(halves)), halves, equal_nan=True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_right_product_and_the_same_bits_among_any_others(instruction_set, format):
    rng = np.random.default_rng(1)
    weight = random_weight(format, (OUTPUTS, INPUTS), rng)
    x = rng.standard_t(3, (700, INPUTS)).astype(np.float32)  # More rows than one task takes.
    x[1, :64] = 0
    together = assert_right_product(instruction_set, weight, x)
    for rows in [*range(1, 21), 49]:
        assert np.array_equal(product(instruction_set, weight, x[:rows]), together[:rows])
    if instruction_set != "portable":
        assert np.array_equal(product(instruction_sets()[0], weight, x), together)


@pytest.mark.parametrize("format", ["Q8_0", "Q4_1", "Q5_0"])
def test_inputs_need_not_be_a_multiple_of_what_is_unpacked_at_once(instruction_set, format):
    rng = np.random.default_rng(4)
    x = rng.standard_normal((50, 256 + 96), np.float32)
    assert_right_product(instruction_set, random_weight(format, (OUTPUTS, x.shape[1]), rng), x)


@pytest.mark.parametrize(("format", "factor_at"), [("Q2_K", 80), ("Q4_K", 0), ("Q5_K", 0)])
@pytest.mark.parametrize("rows", [1, 20])
def test_a_block_whose_factor_is_zero_still_has_its_mins(instruction_set, format, factor_at, rows):
    rng = np.random.default_rng(5)
    weight = random_weight(format, (OUTPUTS, INPUTS), rng)
    weight.blocks[::2, factor_at : factor_at + 2] = 0
    assert_right_product(instruction_set, weight, rng.standard_normal((rows, INPUTS), np.float32))


@pytest.mark.parametrize("format", FORMATS[3:])
def test_the_largest_codes_and_activations_overflow_nothing(instruction_set, format):
    weight = random_weight(format, (OUTPUTS, INPUTS), np.random.default_rng(2))
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][1]
    blocks = weight.blocks.reshape(OUTPUTS, -1, size)
    for row, byte in enumerate([0x00, 0xFF, 0x80, 0x7F, 0x77]):
        blocks[row] = byte
        if format == "MXFP4":
            blocks[row, :, 0] = 0x7F
        else:
            set_factors(format, blocks[row], [1.124, 1.124])
    x = np.ones((2, INPUTS), np.float32) * np.float32([[1], [-1]])
    assert_right_product(instruction_set, weight, x)
    assert_right_product(instruction_set, weight, np.tile(x, (25, 1)))


@pytest.mark.parametrize("format", ["Q8_0", "Q4_K"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row(instruction_set, format, bad):
    x = np.ones((2, INPUTS), np.float32)
    x[0, 70] = bad
    result = product(instruction_set, random_weight(format, (OUTPUTS, INPUTS), np.random.default_rng(3)), x)
    assert np.isfinite(result).tolist() == [[False] * OUTPUTS, [True] * OUTPUTS]


def test_rows_that_do_not_fit_are_not_packed(instruction_set):
    lanes = Program(instruction_set, 1, same_sums=True).lanes
    matrix = Matrix("Q8_0", 4, 32, None, lanes, lambda size: np.zeros(size, np.uint8))
    for first, shape in (0, (4, 33)), (1, (4, 34)), (-1, (1, 34)):
        with pytest.raises(ValueError, match="do not fit"):
            matrix.fill(first, np.zeros(shape, np.uint8))
