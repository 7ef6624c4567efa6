"""The layers that follow pooling: a reranker's head, or the Dense modules of sentence-transformers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftmesh.cython_ext.cpu.program import Program, Rows
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cpu.buffers import new_rows
from draftmesh.services.worker.runners.cpu.weights import Arena, pack
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.services.worker.weights.safetensors import SafetensorsWeights
from draftmesh.shared.model_task import ClassifierHead, DenseSpec, EncoderSpec

# A classifier's modules in a GGUF, in XLM-RoBERTa, in Qwen3 (which has no pooler) and in BERT.
_POOLERS = "cls", "classifier.dense", "pooler.dense"
_CLASSIFIERS = "cls.output", "classifier.out_proj", "score", "classifier"


@dataclass(frozen=True)
class Projection:
    weight: Floats  # [output, input]
    bias: Floats | None = None
    has_tanh: bool = False

    @classmethod
    def read(cls, files: WeightFiles, module: str, outputs: int, inputs: int, *, has_tanh: bool) -> "Projection":
        weight = read_floats(files, f"{module}.weight", outputs, inputs)
        return cls(weight, read_floats(files, name, outputs) if (name := f"{module}.bias") in files else None, has_tanh)

    def as_score(self) -> "Projection":
        """Turns two outputs into one, which is the first less the second."""
        if len(self.weight) == 1:
            return self
        return Projection(
            self.weight[:1] - self.weight[1:], None if self.bias is None else self.bias[:1] - self.bias[1:]
        )


def read_floats(files: WeightFiles, name: str, *shape: int) -> Floats:
    return files.read(name, *shape).values().astype(np.float32)


def read_projections(spec: EncoderSpec, files: WeightFiles, hidden_size: int) -> list[Projection]:
    """Reads the Dense modules or the classifier. They are tiny, so --quantize does not round them."""
    if not isinstance(head := spec.head, ClassifierHead):
        return list(map(_read_dense, spec.dense))

    def read(modules: Sequence[str], outputs: int, *, has_tanh: bool) -> Projection:
        module = next((each for each in modules if f"{each}.weight" in files), modules[-1])
        return Projection.read(files, module, outputs, hidden_size, has_tanh=has_tanh)

    pooler = [read(_POOLERS, hidden_size, has_tanh=True)] if head.has_pooler else []
    return [*pooler, read(_CLASSIFIERS, head.labels, has_tanh=False).as_score()]


def _read_dense(spec: DenseSpec) -> Projection:
    files = SafetensorsWeights([spec.path])
    weight = read_floats(files, "linear.weight", spec.out_features, spec.in_features)
    bias = read_floats(files, "linear.bias", spec.out_features) if spec.has_bias else None
    files.check_all_read()
    return Projection(weight, bias, spec.activation == "tanh")


class Projections:
    """Applies projections to pooled rows. BLAS would not do, because its sums depend on the number of rows."""

    def __init__(self, pooled: Rows, layers: Sequence[Projection], instruction_set: str) -> None:
        self._program, self._out, arena = Program(instruction_set, 1, same_sums=True), pooled, Arena()
        for layer in layers:
            matrix = pack([Weight.of(layer.weight)], layer.bias, arena, self._program.lanes, 1)
            out = new_rows(arena, len(pooled.array), matrix.outputs, plain=False, outputs_only=True)
            self._program.linear(self._out, matrix, out, cap=float(layer.has_tanh))  # A soft cap of 1 is tanh.
            self._out = out
        self.width = self._out.width

    def run(self, batch: Batch) -> Floats:
        self._program.run(batch, 0, len(self._program))
        blocks = self._out.array[: len(batch.output_rows)]  # [output, block, column]
        return blocks.reshape(len(blocks), blocks.shape[1] * blocks.shape[2])[:, : self.width]
