"""Naming the arithmetic of the CPU kernels, which the bits of every result depend on."""

from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import WeightFiles

_KERNEL_REVISION = 2  # Raise this when a change to the kernels changes any bit.


def kernels_fingerprint(instruction_set: str, weight_files: WeightFiles, settings: EngineSettings) -> str:
    """Quantized weights give the same bits on every instruction set that has fused multiply-add."""
    quantize = settings.quantized_type
    if formats := weight_files.quantized_formats | ({quantize, "Q8_0"} if quantize else set()):
        arithmetic = f"{'portable' if instruction_set == 'portable' else 'fma'}/{'+'.join(sorted(formats))}"
    else:
        arithmetic = f"{'avx2' if instruction_set == 'avx-vnni' else instruction_set.partition('-')[0]}/float32"
    return f"fast-{_KERNEL_REVISION}/cpu/{arithmetic}"
