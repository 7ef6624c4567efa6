"""The NEON kernels, cross-compiled and emulated, against this processor's, which the other tests check."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import FORMATS, instruction_sets

KERNELS = Path(__file__).parents[2] / "cython_ext/cpu/kernels"
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SAME_SUMS, NEON_LANES = 16, 4
UNQUANTIZED_TYPES = 3
MUSL_STACK_KB = 128

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR) and "avx2" in instruction_sets()),
        reason=f"needs {CROSS_COMPILER}, {EMULATOR} and AVX2",
    ),
    pytest.mark.timeout(900),  # Compiling takes minutes on a busy machine.
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """one_layer.c for AVX2 and for Arm. -O1 compiles faster, and with these flags computes the same."""
    folder = tmp_path_factory.mktemp("kernels")
    flags = ["-O1", "-ffp-contract=off", "-static", "-pthread", "-I", KERNELS, Path(__file__).with_name("one_layer.c")]
    flags += [KERNELS / name for name in ("dispatch.c", "pack.c", "plan.c", "pool.c")]
    flags += ["-Werror=frame-larger-than=32768"]  # As in setup.py, which compiles only this processor's kernels.
    unused = [f"-Wl,--defsym=dm_{name}=dm_avx2" for name in ("avx512_vnni", "avx512", "avx_vnni", "portable")]
    commands = [
        ["cc", *flags, KERNELS / "isa_avx2.c", *unused, "-lm", "-o", folder / "native"],
        [CROSS_COMPILER, *flags, *KERNELS.glob("isa_neon*.c"), "-lm", "-o", folder / "arm"],
    ]
    with ThreadPoolExecutor() as threads:
        list(threads.map(subprocess.check_call, commands))
    return folder


def outputs(*command, types=None):
    """One row for each type of weight, or for each of the first `types`."""
    types = types or len(FORMATS)
    return np.frombuffer(subprocess.check_output([*map(str, command), str(types)]), np.float32).reshape(types, -1)


@pytest.mark.parametrize(
    ("processor", "instruction_set"), [("cortex-a72", "neon"), ("neoverse-n1", "neon-dotprod"), ("max", "neon-i8mm")]
)
def test_neon_has_the_bits_of_avx2(programs, processor, instruction_set):
    emulated = [EMULATOR, "-cpu", processor, programs / "arm", instruction_set]
    expected = outputs(programs / "native", "avx2", SAME_SUMS)
    assert np.isfinite(expected).all()
    assert (expected.std(axis=1) > 0.05).all()
    equal = (outputs(*emulated, SAME_SUMS) == expected).all(axis=1)
    assert dict(zip(FORMATS, equal, strict=True)) == dict.fromkeys(FORMATS, True)
    # Unquantized models sum in as many parts as the processor has lanes.
    unquantized = outputs(*emulated, NEON_LANES, types=UNQUANTIZED_TYPES)
    np.testing.assert_allclose(unquantized, expected[:UNQUANTIZED_TYPES], atol=1e-5)


@pytest.mark.parametrize(("processor", "lacking"), [("cortex-a72", "neon-dotprod"), ("neoverse-n1", "neon-i8mm")])
def test_a_processor_is_not_offered_what_it_lacks(programs, processor, lacking):
    assert subprocess.call([EMULATOR, "-cpu", processor, programs / "arm", lacking, str(SAME_SUMS)]) == 2


def test_a_layer_runs_on_threads_with_the_small_stack_of_musl(programs):
    """glibc gives every thread as much stack as the shell's limit gives the first."""
    command = [programs / "native", "avx2", SAME_SUMS]
    limited = ["sh", "-c", f'ulimit -s {MUSL_STACK_KB} && exec "$@"', "sh", *command]
    assert outputs(*limited).tobytes() == outputs(*command).tobytes()
