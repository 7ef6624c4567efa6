"""Finding a layer's tensors, however the weight files name and fuse them, and putting them on the device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Generic, cast

import numpy as np
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.kernels import DeltaWeights, Kernels, Matrix, Rows, Vector
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.services.worker.weights.mxfp4 import from_safetensors
from draftmesh.services.worker.weights.quantizing import quantized
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.specs import ExpertsSpec, GatedDeltaSpec

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_INTEGERS = {"I32": np.int32, "I64": np.int64}


@dataclass(frozen=True)
class Loader(Generic[Rows, Matrix, Vector]):
    """Loads tensors by Llama's names, relative to `prefix`.

    It undoes the files' `Convention`, so layers need not know the format.
    """

    config: DecoderConfig
    weight_files: WeightFiles
    kernels: Kernels[Rows, Matrix, Vector]
    quantize: str | None = None
    """The ggml type that matrices are rounded to."""
    prefix: str = ""

    @staticmethod
    def for_reading(config: DecoderConfig, weight_files: WeightFiles) -> "Loader[Any, Any, Any]":
        """Returns a loader that only reads tensors. It has no kernels, so it cannot put any on a device."""
        return Loader(config, weight_files, cast(Any, None))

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

    def token_ids(self, name: str, count: int) -> NDArray[np.int32]:
        """Reads a head's list of the tokens that it scores. The kernels trust every id, so they are checked here."""
        weight = self.read(name, count)
        ids = weight.blocks.view(_INTEGERS[weight.format]) if weight.format in _INTEGERS else weight.values()
        if name == "d2t" and self._convention.token_map_offsets:
            ids = ids + np.arange(count)
        if not 0 <= ids.min() <= ids.max() < self.config.vocab_size or len(np.unique(ids)) < count:
            raise DraftmeshError(f"The head's {name} must list distinct token ids below {self.config.vocab_size}.")
        return ids.astype(np.int32)

    def norm_values(self, name: str, size: int | None = None) -> NDArray[np.float32]:
        values = self.values(f"{name}.weight", size or self.config.hidden_size)
        return values + np.float32(offset) if (offset := self._convention.norm_offset) else values

    def norm(self, name: str) -> Vector:
        return self.kernels.load_vector(self.norm_values(name))

    def projections(self, fused: str, inputs: int, **outputs: int) -> list[Weight]:
        """Reads matrices that share an input, whether they are stored one by one or stacked as `fused`."""
        if f"{next(iter(outputs))}.weight" in self or f"{fused}.weight" not in self:
            return [self.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        whole = self.read(f"{fused}.weight", sum(outputs.values()), inputs)
        return [whole.take(slice(*rows)) for rows in pairwise(accumulate(outputs.values(), initial=0))]

    def delta_weights(self, spec: GatedDeltaSpec) -> DeltaWeights[Vector]:
        """The vectors of a gated-delta layer's recurrence, with the order in which its value heads are stored."""
        stored = self.values("A_log", spec.value_heads)
        rates = -np.exp(stored.astype(np.float64)) if self._convention.logarithmic_decay else stored
        return DeltaWeights(
            spec=spec,
            decay_rates=self.kernels.load_vector(rates),
            step_bias=self.kernels.load_vector(self.values("dt_bias", spec.value_heads)),
            tiled=self._convention.tiled_value_heads,
        )

    def expert_matrices(self, spec: ExpertsSpec) -> Iterator[list[Weight]]:
        """Yields every expert's gate matrix, then their up matrices, and then their down matrices."""
        hidden, inner, experts = self.config.hidden_size, spec.intermediate_size, range(spec.count)
        shapes = dict(zip(_PROJECTIONS, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
        if "0.gate_proj.weight" in self:
            for name, shape in shapes.items():
                yield [self.read(f"{expert}.{name}.weight", *shape) for expert in experts]
            return
        is_interleaved = self._convention.interleaved_experts

        def stacked(name: str, outputs: int, inputs: int) -> list[Weight]:
            if f"{name}_blocks" in self:
                groups = spec.count, outputs, inputs // 32
                whole = from_safetensors(self.read(f"{name}_blocks", *groups, 16), self.read(f"{name}_scales", *groups))
            elif is_interleaved:
                whole = Weight.of(self.read(name, spec.count, inputs, outputs).values().swapaxes(1, 2))
            else:
                whole = self.read(name, spec.count, outputs, inputs)
            return [whole.take(expert) for expert in experts]

        if "gate_proj" in self:
            yield stacked("gate_proj", inner, hidden)
            yield stacked("up_proj", inner, hidden)
        else:
            both = stacked("gate_up_proj", 2 * inner, hidden)
            for rows in (np.s_[::2], np.s_[1::2]) if is_interleaved else (np.s_[:inner], np.s_[inner:]):
                yield [weight.take(rows) for weight in both]
        yield stacked("down_proj", hidden, inner)

    def expert_biases(self, spec: ExpertsSpec) -> list[NDArray[np.float32] | None]:
        if not spec.has_bias:
            return [None] * len(_PROJECTIONS)
        inner, down = spec.intermediate_size, self.values("down_proj_bias", spec.count, self.config.hidden_size)
        if "gate_proj_bias" in self:
            return [
                self.values("gate_proj_bias", spec.count, inner),
                self.values("up_proj_bias", spec.count, inner),
                down,
            ]
        both = self.values("gate_up_proj_bias", spec.count, 2 * inner)
        return [both[:, ::2], both[:, 1::2], down]

    def rounded(self, weight: Weight) -> Weight:
        return quantized(weight, self.quantize) if self.quantize else weight

    def matrix(self, *weights: Weight, bias: NDArray[Any] | None = None) -> Matrix:
        return self.kernels.load_matrix(list(map(self.rounded, weights)), bias)

    def linear(self, name: str, outputs: int, inputs: int, *, has_bias: bool = False) -> Matrix:
        bias = self.values(f"{name}.bias", outputs) if has_bias else None
        return self.matrix(self.read(f"{name}.weight", outputs, inputs), bias=bias)

    def output_weight(self) -> Weight:
        """Reads the output matrix, which is the embedding if the two are tied."""
        name = "lm_head.weight" if "lm_head.weight" in self else "model.embed_tokens.weight"
        return self.read(name, self.config.vocab_size, self.config.hidden_size)

    def vocabulary_matrix(self, weight: Weight) -> Matrix:
        """Loads an embedding or output matrix. These suffer most from rounding, so --quantize leaves them 8 bits."""
        return replace(self, quantize=self.quantize and "Q8_0").matrix(weight)

    def unrounded(self) -> "Loader[Rows, Matrix, Vector]":
        """Returns a loader that ignores --quantize, for small matrices that steer a layer, such as a router's."""
        return replace(self, quantize=None)

    @property
    def _convention(self) -> Convention:
        return self.weight_files.convention(self.config)

    def _stored_name(self, name: str) -> str:
        name = self.prefix + name
        for ours, theirs in self._convention.renamed.items():
            name = name.replace(ours, theirs)
        return name
