"""The feed-forward part of a layer: dense, or a mixture of experts."""

from typing import Generic

from draftmesh.services.worker.models.kernels import ExpertWeights, Matrix, Rows, Vector
from draftmesh.services.worker.models.loader import Loader
from draftmesh.shared.model_files.architecture.specs import SIGMOID, ExpertsSpec


class Mlp(Generic[Rows, Matrix, Vector]):
    def __init__(self, load: Loader[Rows, Matrix, Vector], size: int) -> None:
        self._kernels, hidden = load.kernels, load.config.hidden_size
        halves = load.projections("gate_up_proj", hidden, gate_proj=size, up_proj=size)
        self._gate_up = load.kernels.load_gated_matrix(*map(load.rounded, halves))
        self.down = load.linear("down_proj", hidden, size)

    def inner(self, x: Rows) -> Rows:
        return self._kernels.gated_linear(x, self._gate_up)

    def add_to(self, residual: Rows, x: Rows) -> None:
        self._kernels.add_linear(residual, self.inner(x), self.down)


class Experts(Generic[Rows, Matrix, Vector]):
    def __init__(self, load: Loader[Rows, Matrix, Vector], spec: ExpertsSpec, scales: Vector | None = None) -> None:
        self._kernels, hidden = load.kernels, load.config.hidden_size
        self.router = load.unrounded().linear("gate", spec.count, hidden, has_bias=spec.has_bias)
        stored = load.within("experts")
        gate, up, down = (
            load.kernels.load_experts(list(map(load.rounded, weights)), bias)
            for weights, bias in zip(stored.expert_matrices(spec), stored.expert_biases(spec), strict=True)
        )
        self.weights = ExpertWeights(spec=spec, gate=gate, up=up, down=down, scales=scales)
        self._shared = None
        if spec.shared_size:
            shared_gate = load.unrounded().linear("shared_expert_gate", 1, hidden)
            self._shared = Mlp(load.within("shared_expert"), spec.shared_size), shared_gate

    def add_to(self, residual: Rows, x: Rows) -> None:
        kernels = self._kernels
        kernels.experts(x, kernels.linear(x, self.router), self.weights, residual)
        if self._shared:
            mlp, gate = self._shared
            kernels.add_linear(residual, kernels.gate(mlp.inner(x), kernels.linear(x, gate), SIGMOID), mlp.down)
