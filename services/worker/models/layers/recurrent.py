"""The layers that keep a state in place of a KV cache, up to their output projections."""

from typing import Generic

import numpy as np

from draftmesh.services.worker.models.kernels import Convolution, Matrix, Rows, Vector
from draftmesh.services.worker.models.loader import Loader
from draftmesh.shared.model_files.architecture.specs import IDENTITY, SILU, ConvolutionSpec, GatedDeltaSpec


class GatedDelta(Generic[Rows, Matrix, Vector]):
    """Qwen3.5's linear attention."""

    def __init__(self, load: Loader[Rows, Matrix, Vector], index: int, spec: GatedDeltaSpec) -> None:
        load = load.within("linear_attn")
        self._kernels, self._index, self._spec = load.kernels, index, spec
        hidden, heads, values = load.config.hidden_size, spec.value_heads, spec.value_heads * spec.value_dim
        inputs = load.projections("in_proj_qkv_z", hidden, in_proj_qkv=spec.channels, in_proj_z=values)
        gates = load.projections("in_proj_b_a", hidden, in_proj_b=heads, in_proj_a=heads)
        self._projection = load.unrounded().matrix(*map(load.rounded, inputs), *gates)
        taps = load.values("conv1d.weight", spec.channels, 1, spec.taps).reshape(spec.channels, -1)
        self._convolution = Convolution(weights=taps, bias=None, activation=SILU)
        self._weights = load.delta_weights(spec)
        self._norm = load.kernels.load_vector(np.tile(load.values("norm.weight", spec.value_dim), heads))
        self.output = load.linear("out_proj", hidden, values)

    def __call__(self, x: Rows) -> Rows:
        kernels, spec = self._kernels, self._spec
        values = spec.value_heads * spec.value_dim
        projected = kernels.linear(x, self._projection)
        qkv = kernels.convolve(kernels.columns(projected, 0, spec.channels), self._index, self._convolution)
        gates = kernels.columns(projected, spec.channels + values, 2 * spec.value_heads)
        read = kernels.group_norm(
            kernels.gated_delta(qkv, gates, self._index, self._weights), self._norm, spec.value_dim
        )
        return kernels.gate(read, kernels.columns(projected, spec.channels, values), SILU)


class ShortConvolution(Generic[Rows, Matrix, Vector]):
    """LFM2's mixer, which is a short convolution between two gates."""

    def __init__(self, load: Loader[Rows, Matrix, Vector], index: int, spec: ConvolutionSpec) -> None:
        load = load.within("conv")
        self._kernels, self._index, self._width = load.kernels, index, spec.channels
        self._projection = load.linear("in_proj", 3 * spec.channels, spec.channels, has_bias=spec.has_bias)
        self._convolution = Convolution(
            weights=load.values("conv.weight", spec.channels, 1, spec.taps).reshape(spec.channels, -1),
            bias=load.values("conv.bias", spec.channels) if spec.has_bias else None,
            activation=IDENTITY,
        )
        self.output = load.linear("out_proj", spec.channels, spec.channels, has_bias=spec.has_bias)

    def __call__(self, x: Rows) -> Rows:
        kernels = self._kernels
        projected = kernels.linear(x, self._projection)
        before, after, values = (kernels.columns(projected, part * self._width, self._width) for part in range(3))
        mixed = kernels.convolve(kernels.gate(values, before, IDENTITY), self._index, self._convolution)
        return kernels.gate(mixed, after, IDENTITY)
