"""The kernels' exact GELU against the error function in float64."""

import math

import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import COLUMNS, Program, Rows, instruction_sets
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.shared.model_files.architecture.specs import EXACT_GELU


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_the_exact_gelu_is_right_at_every_magnitude(instruction_set):
    magnitudes = np.concatenate([np.linspace(0, 12, 63 * COLUMNS), np.logspace(-30, 38, COLUMNS)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    gate, ones, out = (Rows(each.reshape(1, -1, COLUMNS), len(x), False) for each in (x, np.ones_like(x), x.copy()))
    program, batch = Program(instruction_set, 1, same_sums=True), Batch(1)
    program.gate(ones, gate, EXACT_GELU, out)
    batch.add([0], 0, [0], outputs=0)
    program.run(batch, 0, 1)
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(out.array.ravel(), expected, atol=1e-6, rtol=2e-7)
