"""A draft model on the CPU kernels, made cheap: a pass is bound by reading weights, whose bits no output needs."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, Matrix, Rows
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels, Matrices
from draftmesh.services.worker.runners.cpu.loading import cpu_config, instruction_set_for
from draftmesh.services.worker.runners.cpu.runner import CpuRunner
from draftmesh.services.worker.runners.cpu.weights import round_up
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.services.worker.weights.base import Weight
from draftmesh.services.worker.weights.quantizing import in_four_bits, quantized
from draftmesh.shared.model_files.base import ModelFiles

_PARTS = 12


class _RoundingKernels(CpuKernels):
    """Rounds matrices to 4 bits, and multiplies by the output matrix in parts, with which the program ends.

    What is small and suffers much from rounding keeps 8 bits: matrices with fewer outputs than the hidden size, such as
    grouped keys and values or a router, and the output matrix's first part, which has the commonest tokens.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.part_tokens = round_up(-(-self._config.vocab_size // _PARTS), COLUMNS)
        self.part_ends: list[int] = []
        """The number of operations up to the end of each part."""
        self._tables: dict[Matrix, Weight] = {}
        self._parts: Matrices = ()

    def load_matrix(self, weights: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrices:
        width = self._config.hidden_size
        if [weight.shape for weight in weights] != [(self._config.vocab_size, width)]:
            return super().load_matrix([_rounded(each, each.shape[0] < width) for each in weights], bias)
        # An embedding is read a row at a time, so it keeps its bits. If it is the output matrix too, that is a copy.
        [table] = super().load_matrix(weights, bias)
        self._tables[table] = weights[0]
        return (table,)

    def load_experts(self, weights: Sequence[Weight], biases: NDArray[Any] | None) -> Matrices:
        return super().load_experts(list(map(in_four_bits, weights)), biases)

    def capped_linear(self, x: Rows, weight: Matrices, cap: float) -> Rows:
        if x.outputs_only and (table := self._tables.get(weight[0])):
            size = self.part_tokens
            parts = [_rounded(table.take(slice(at, at + size)), not at) for at in range(0, table.shape[0], size)]
            weight = self._parts = tuple(CpuKernels.load_matrix(self, [part])[0] for part in parts)
            self._tables.clear()
        return super().capped_linear(x, weight, cap)

    def _multiply(self, x: Rows, matrix: Matrix, out: Rows, **options: Any) -> None:
        super()._multiply(x, matrix, out, **options)
        if matrix in self._parts:
            self.part_ends.append(len(self._program))


class DraftRunner(CpuRunner):
    """Its tokens are taken to be numbered roughly by frequency, as BPE numbers them."""

    def __init__(self, files: ModelFiles, settings: EngineSettings) -> None:
        config, weight_files = cpu_config(files), open_weights(files)
        self._rounding = _RoundingKernels(config, weight_files, settings, instruction_set_for(settings), quantized=True)
        super().__init__(Decoder(config, weight_files, self._rounding), self._rounding, "")

    def whole_parts(self, tokens: int) -> int:
        """Returns the most token ids that `run_for` scores in the time of the first `tokens`."""
        return min(round_up(tokens, self._rounding.part_tokens), self.vocab_size)

    def run_for(self, batch: Batch, tokens: int) -> StepOutput:
        """Runs a pass that computes only the logits of the first `tokens` ids. The others hold junk."""
        kernels = self._rounding
        kernels.run(batch, [(0, kernels.part_ends[(min(tokens, self.vocab_size) - 1) // kernels.part_tokens])])
        return self._output(batch)


def _rounded(weight: Weight, is_delicate: bool) -> Weight:
    return quantized(weight, "Q8_0") if is_delicate else in_four_bits(weight)
