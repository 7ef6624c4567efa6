"""Compiles what a model's steps launch, for a GPU that need not be there, and prints each kernel's needs as JSON.

python -m tests.gpu.compile_kernels ARCHITECTURE SHARED_BYTES {CONFIG_JSON ROWS... | widest-attention | packed ROWS...}
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import gguf
import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.cache_plan import Capacity
from draftmesh.services.worker.runners.cuda import attention, hardware, linear, packed
from draftmesh.services.worker.runners.cuda.kernels import CudaKernels
from draftmesh.services.worker.runners.cuda.layout import Layout
from draftmesh.services.worker.weights.base import Weight, WeightFiles

META = torch.device("meta")


class _Shapes(WeightFiles):
    """Weights that take no memory."""

    def __contains__(self, name):
        return False

    def read(self, name, *shape):
        return Weight.of(np.broadcast_to(np.float32(0), shape))


class _WeightlessKernels(CudaKernels):
    def _upload(self, values, dtype):
        return torch.empty(values.shape, dtype=dtype, device=META)

    def load_gated_matrix(self, gate, up):
        return self.load_matrix([gate, up])


def _launch(shape, row_counts):
    config = read_config(shape | {"num_hidden_layers": 1})
    kernels = _WeightlessKernels(config, max(row_counts), META)
    kernels.allocate_cache(Capacity(pages=30_000, max_model_len=64), max_sequences=128)
    llama = Decoder(config, _Shapes(), kernels)
    for rows in row_counts:
        kernels.begin(rows)
        llama.forward()


def _launch_widest_attention():
    queries, keys = (torch.empty(16, heads, 256, dtype=torch.bfloat16, device=META) for heads in (16, 8))
    layout = Layout(max_rows=16, max_sequences=1, max_model_len=16, group=2)
    batch = layout.view(torch.empty(layout.size, dtype=torch.int32, device=META))
    partials = attention.new_partials(16, 16, 256, META)
    attention.attend(queries, keys, keys, batch, partials, queries, window=4096, softcap=50.0, sinks=queries[0, 0])


def _launch_packed(row_counts):
    def empty(*shape, dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    count = empty(1, dtype=torch.int32)
    for format in packed.FORMATS:
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
        planes = packed.pack(format, empty(4096, 4096 // values * size, dtype=torch.uint8), 4096)
        for rows in row_counts:
            out = empty(1, rows, 4096, dtype=torch.float32)
            linear.linear(empty(rows, 4096, dtype=torch.bfloat16), planes, None, count, out)
        packed.gather(planes, count, count, out[0])


def _needs(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "products": sorted(set(re.findall(r"(wgmma|mma)\.\w+(?:\.sync)?\.aligned\.(m\d+n\d+k\d+)", ptx))),
        "pipelined": "cp.async.cg" in ptx,
        "fused": "fma.rn.f32" in ptx,
    }


def main(architecture, shared_bytes, model, *row_counts):
    target = GPUTarget("cuda", int(architecture), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    hardware.shared_bytes = lambda _: int(shared_bytes)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    if model == "widest-attention":
        _launch_widest_attention()
    elif model == "packed":
        _launch_packed([int(rows) for rows in row_counts])
    else:
        _launch(json.loads(model), [int(rows) for rows in row_counts])
    for kernel in compiled.values():
        print(json.dumps(_needs(kernel)))


if __name__ == "__main__":
    main(*sys.argv[1:])
