"""A served model on the CPU kernels that tells which experts its passes read."""

from draftmesh.cython_ext.cpu.program import Rows
from draftmesh.services.worker.models.kernels import ExpertWeights
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels, Matrices
from draftmesh.services.worker.runners.cpu.runner import CpuRunner, Network


class ExpertCountingKernels(CpuKernels):
    """Counts only the layers that run on all rows of a batch, which leaves out the last."""

    _expert_bytes = 0

    def experts(
        self, x: Rows, router_logits: Rows, weights: ExpertWeights[Matrices, Floats], residual: Rows | None
    ) -> Rows:
        before = self._weight_bytes
        out = super().experts(x, router_logits, weights, residual)
        self._expert_bytes += 0 if x.outputs_only else self._weight_bytes - before
        return out

    def expert_share(self) -> float:
        return self._expert_bytes / self._weight_bytes

    def chosen_experts(self, rows: int) -> bytearray:
        return self._program.chosen_experts(rows)


class ExpertCountingRunner(CpuRunner):
    def __init__(self, network: Network, kernels: ExpertCountingKernels, fingerprint: str) -> None:
        super().__init__(network, kernels, fingerprint)
        self.expert_share, self._counting = kernels.expert_share(), kernels

    def chosen_experts(self, rows: int) -> bytearray:
        return self._counting.chosen_experts(rows)
