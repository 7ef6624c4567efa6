"""Finding a layer's tensors, however the weight files name and fuse them, and putting them on the device."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.kernels import Kernels, Matrix, Rows, Vector
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.services.worker.weights.quantizing import quantized


@dataclass(frozen=True)
class Loader(Generic[Rows, Matrix, Vector]):
    """Names are Llama's, and relative to `prefix`."""

    config: DecoderConfig
    weight_files: WeightFiles
    kernels: Kernels[Rows, Matrix, Vector]
    quantize: str | None = None
    """The ggml type that matrices are rounded to."""
    prefix: str = ""

    def within(self, module: str) -> "Loader[Rows, Matrix, Vector]":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self.weight_files

    def read(self, name: str, *shape: int) -> Weight:
        return self.weight_files.read(self._stored_name(name), *shape)

    def discard(self, name: str) -> None:
        self.weight_files.discard(self._stored_name(name))

    def values(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self.read(name, *shape).values().astype(np.float32)

    def norm_values(self, name: str, size: int | None = None) -> NDArray[np.float32]:
        values = self.values(f"{name}.weight", size or self.config.hidden_size)
        return values if self.weight_files.is_converted else values + np.float32(self.config.norm_offset)

    def norm(self, name: str) -> Vector:
        return self.kernels.load_vector(self.norm_values(name))

    def projections(self, fused: str, inputs: int, **outputs: int) -> list[Weight]:
        """Matrices of one input, which are stored one by one or stacked as `fused`."""
        if f"{next(iter(outputs))}.weight" in self or f"{fused}.weight" not in self:
            return [self.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        whole = self.read(f"{fused}.weight", sum(outputs.values()), inputs)
        return [whole.take(slice(*rows)) for rows in pairwise(accumulate(outputs.values(), initial=0))]

    def rounded(self, weight: Weight) -> Weight:
        return quantized(weight, self.quantize) if self.quantize else weight

    def matrix(self, *weights: Weight, bias: NDArray[Any] | None = None) -> Matrix:
        return self.kernels.load_matrix(list(map(self.rounded, weights)), bias)

    def linear(self, name: str, outputs: int, inputs: int, *, has_bias: bool = False) -> Matrix:
        bias = self.values(f"{name}.bias", outputs) if has_bias else None
        return self.matrix(self.read(f"{name}.weight", outputs, inputs), bias=bias)

    def vocabulary_matrix(self, weight: Weight) -> Matrix:
        """These suffer most from rounding, so they keep 8 bits."""
        return replace(self, quantize=self.quantize and "Q8_0").matrix(weight)

    def unrounded(self) -> "Loader[Rows, Matrix, Vector]":
        """For the small matrices that steer a layer, such as a router's."""
        return replace(self, quantize=None)

    def _stored_name(self, name: str) -> str:
        name = self.prefix + name
        for ours, theirs in () if self.weight_files.is_converted else self.config.renamed.items():
            name = name.replace(ours, theirs)
        return name
