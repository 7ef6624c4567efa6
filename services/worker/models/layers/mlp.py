"""The feed-forward part of a layer: dense, or a mixture of experts."""

from collections.abc import Iterator
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.models.kernels import (
    ExpertWeights,
    Matrix,
    Rows,
    Vector,
)
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.models.specs import (
    SIGMOID,
    ExpertsSpec,
)
from draftmesh.services.worker.weights.base import Weight
from draftmesh.services.worker.weights.mxfp4 import from_safetensors

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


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
            for weights, bias in zip(_matrices(stored, spec), _biases(stored, spec), strict=True)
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


def _matrices(load: Loader[Rows, Matrix, Vector], spec: ExpertsSpec) -> Iterator[list[Weight]]:
    """Every expert's gate matrix, then their up and their down matrices."""
    hidden, inner, experts = load.config.hidden_size, spec.intermediate_size, range(spec.count)
    shapes = dict(zip(_PROJECTIONS, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
    if "0.gate_proj.weight" in load:
        for name, shape in shapes.items():
            yield [load.read(f"{expert}.{name}.weight", *shape) for expert in experts]
        return
    is_interleaved = spec.is_interleaved and not load.weight_files.is_converted

    def stacked(name: str, outputs: int, inputs: int) -> list[Weight]:
        if f"{name}_blocks" in load:
            groups = spec.count, outputs, inputs // 32
            whole = from_safetensors(load.read(f"{name}_blocks", *groups, 16), load.read(f"{name}_scales", *groups))
        elif is_interleaved:
            whole = Weight.of(load.read(name, spec.count, inputs, outputs).values().swapaxes(1, 2))
        else:
            whole = load.read(name, spec.count, outputs, inputs)
        return [whole.take(expert) for expert in experts]

    if "gate_proj" in load:
        yield stacked("gate_proj", inner, hidden)
        yield stacked("up_proj", inner, hidden)
    else:
        both = stacked("gate_up_proj", 2 * inner, hidden)
        for rows in (np.s_[::2], np.s_[1::2]) if is_interleaved else (np.s_[:inner], np.s_[inner:]):
            yield [weight.take(rows) for weight in both]
    yield stacked("down_proj", hidden, inner)


def _biases(load: Loader[Rows, Matrix, Vector], spec: ExpertsSpec) -> list[NDArray[np.float32] | None]:
    if not spec.has_bias:
        return [None] * len(_PROJECTIONS)
    inner, down = spec.intermediate_size, load.values("down_proj_bias", spec.count, load.config.hidden_size)
    if "gate_proj_bias" in load:
        return [load.values("gate_proj_bias", spec.count, inner), load.values("up_proj_bias", spec.count, inner), down]
    both = load.values("gate_up_proj_bias", spec.count, 2 * inner)
    return [both[:, ::2], both[:, 1::2], down]
