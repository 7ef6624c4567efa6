"""The experts' matrices, which see only the rows that are routed to them, against a plain linear layer for each."""

import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import COLUMNS, Program, Routing, Rows, instruction_sets
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.cpu.weights import Arena, pack
from draftmesh.shared.model_files.architecture.specs import IDENTITY
from tests.harness.weights import random_weight

EXPERTS, ACTIVE, INPUTS, OUTPUTS, ROWS = 5, 2, 768, 64, 200


def in_blocks(values):
    blocks = np.ascontiguousarray(values.astype(np.float32).reshape(len(values), -1, COLUMNS).swapaxes(0, 1))
    return Rows(blocks.swapaxes(0, 1), values.shape[1], False)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(
    "formats", [("Q4_K", "Q4_K"), ("Q6_K", "Q8_0"), ("Q4_K", "F16"), ("F16", "Q4_K")], ids="+".join
)
def test_a_pair_has_the_bits_of_its_row_times_its_expert(instruction_set, formats):
    rng, program, arena = np.random.default_rng(0), Program(instruction_set, 2, same_sums=True), Arena()
    gates, ups = (
        [pack([random_weight(format, (OUTPUTS, INPUTS), rng)], None, arena, program.lanes, 1) for _ in range(EXPERTS)]
        for format in formats
    )
    x = in_blocks(rng.standard_normal((ROWS, INPUTS)))
    logits = rng.standard_normal((ROWS, COLUMNS)) - np.arange(COLUMNS)
    chosen = np.argsort(-logits[:, :EXPERTS])[:, :ACTIVE]
    rows_of = [np.flatnonzero((chosen == expert).any(axis=1)) for expert in range(EXPERTS)]
    assert 0 < len(rows_of[-1]) < 6 < 160 < len(rows_of[0])  # One tile of rows, and more than one task takes.

    routing, pairs = Routing(EXPERTS, ACTIVE, True, ROWS), in_blocks(np.zeros((ROWS * ACTIVE, INPUTS)))
    program.route(in_blocks(logits), routing, x, pairs)
    program.expert_linear(pairs, gates, routing, out := in_blocks(np.zeros((ROWS * ACTIVE, OUTPUTS))))
    program.expert_linear(pairs, ups, routing, out, IDENTITY)
    dense = [in_blocks(np.zeros((ROWS, OUTPUTS))) for _ in range(EXPERTS)]
    for gate, up, own in zip(gates, ups, dense, strict=True):
        program.linear(x, gate, own)
        program.linear(x, up, own, activation=IDENTITY)
    batch = Batch(1)
    batch.add([0] * ROWS, 0, range(ROWS), outputs=ROWS)
    program.run(batch, 0, len(program))

    expected = np.concatenate([own.array[rows] for own, rows in zip(dense, rows_of, strict=True)])
    assert expected.all()
    assert np.array_equal(out.array, expected)
