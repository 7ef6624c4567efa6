"""Where Triton kernels run in tests: on the GPU with `-m gpu`, and otherwise under Triton's interpreter."""

import os

import numpy as np
import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and runs only with `-m gpu`")
    if config.option.markexpr != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, when it is imported.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.markexpr == "gpu":
        import torch

        if torch.cuda.is_available():
            return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
    items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def _tensor_core_dot(builder, a, b, total, *_):
    """Adds 16 products at a time, as the hardware does. numpy's own order of summing depends on the shapes."""
    result = total.data
    for start in range(0, a.data.shape[1], 16):
        step = a.data[:, start : start + 16].astype(np.float64) @ b.data[start : start + 16].astype(np.float64)
        result = (result + step).astype(np.float32)
    return type(total)(result, total.dtype.scalar)


@pytest.fixture(
    params=[
        pytest.param("cpu", id="interpreter-assuming-a-batch-invariant-dot"),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Runs a test in both places. Equal bits on the CPU show only that nothing but `tl.dot` could break them."""
    import torch

    if request.param == "cpu":
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", _tensor_core_dot)
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture
def dtype(device):
    """The interpreter cannot multiply in bfloat16."""
    import torch

    return torch.bfloat16 if device.type == "cuda" else torch.float16
