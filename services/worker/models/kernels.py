"""What the layers ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from numpy.typing import NDArray

from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files.architecture.specs import Activation, AttentionSpec, ExpertsSpec, GatedDeltaSpec

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")


@dataclass(frozen=True, kw_only=True)
class HeadWeights(Generic[Vector]):
    query_norm: Vector | None
    key_norm: Vector | None
    value_norm: Vector | None
    sinks: Vector | None


@dataclass(frozen=True, kw_only=True)
class ExpertWeights(Generic[Matrix, Vector]):
    spec: ExpertsSpec
    gate: Matrix
    up: Matrix
    down: Matrix
    scales: Vector | None


@dataclass(frozen=True, kw_only=True)
class Convolution:
    weights: NDArray[Any]  # [channel, tap]
    bias: NDArray[Any] | None
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class DeltaWeights(Generic[Vector]):
    spec: GatedDeltaSpec
    decay_rates: Vector
    step_bias: Vector
    tiled: bool
    """Value head h reads key head h % key_heads, as in a GGUF. Otherwise neighbouring value heads share a key head."""


class Kernels(ABC, Generic[Rows, Matrix, Vector]):
    """A device's kernels, with its own types for activations and weights. A Llama needs only the abstract ones.

    The model's calls are made once and replayed for every batch, so they may not depend on the batch. A result lasts
    until the same kernel gives another of its width. No row's result may depend on the other rows of a batch.
    """

    @abstractmethod
    def load_vector(self, values: NDArray[Any]) -> Vector: ...

    @abstractmethod
    def load_matrix(self, weights: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        """Stacks `weights`, whose formats may differ, along their outputs."""

    @abstractmethod
    def load_gated_matrix(self, gate: Weight, up: Weight) -> Matrix: ...

    @abstractmethod
    def embed(self, table: Matrix) -> Rows:
        """Looks up the batch's tokens in `table`, and applies the model's embedding multiplier."""

    @abstractmethod
    def rms_norm(self, x: Rows, scale: Vector) -> Rows: ...

    @abstractmethod
    def linear(self, x: Rows, weight: Matrix) -> Rows: ...

    @abstractmethod
    def add_linear(self, residual: Rows, x: Rows, weight: Matrix) -> None:
        """residual += linear(x) * the model's residual multiplier"""

    @abstractmethod
    def gated_linear(self, x: Rows, weight: Matrix) -> Rows:
        """activation(gate(x)) * up(x), with the model's activation"""

    @abstractmethod
    def attention(self, qkv: Rows, layer: int, spec: AttentionSpec, heads: HeadWeights[Vector]) -> Rows:
        """Applies the batch's moves, rotates queries and keys, stores keys and values, and attends."""

    @abstractmethod
    def output_rows(self, *xs: Rows) -> tuple[Rows, ...]:
        """Keeps the rows whose logits are wanted."""

    @abstractmethod
    def keep(self, x: Rows, layer: int) -> Rows:
        """Copies `x`, which a norm has just read or written, to a buffer that only `layer`'s hidden states use."""

    def embed_with_hidden(self, table: Matrix, scale: Vector, weight: Matrix) -> Rows:
        """A head's input: each token's embedding and its `Batch.input_hidden`, normed apart and then projected."""
        self._lack("heads that read hidden states")

    def embed_beside_hidden(self, table: Matrix, size: int) -> Rows:
        """Puts each token's embedding and its `Batch.input_hidden`, both `size` wide, side by side."""
        self._lack("heads that read hidden states")

    def input_hidden(self, width: int) -> Rows:
        """Returns the rows of `Batch.input_hidden`."""
        self._lack("heads that read hidden states")

    def columns(self, x: Rows, first: int, width: int) -> Rows:
        """Returns a view of `width` columns of `x`, starting at column `first`."""
        self._lack("gates")

    def gate(self, x: Rows, gate: Rows, activation: Activation) -> Rows:
        """x * activation(gate). A gate of one column applies to the whole row."""
        self._lack("gates")

    def group_norm(self, x: Rows, scale: Vector, group: int) -> Rows:
        """Applies `rms_norm` to each run of `group` columns separately."""
        self._lack("norms of single heads")

    def add_norm(self, residual: Rows, x: Rows, scale: Vector, multiplier: float = 1.0) -> None:
        """residual = (residual + rms_norm(x)) * multiplier"""
        self._lack("norms after attention")

    def embed_per_layer(self, table: Matrix, projected: Rows, scale: Vector, size: int) -> Rows:
        """Computes Gemma 4's input for each layer, `size` wide, from the table's rows and the norm of `projected`."""
        self._lack("per-layer embeddings")

    def capped_linear(self, x: Rows, weight: Matrix, cap: float) -> Rows:
        self._lack("soft caps")

    def load_experts(self, weights: Sequence[Weight], biases: NDArray[Any] | None) -> Matrix:
        """Loads the same projection of every expert."""
        self._lack("experts")

    def experts(
        self, x: Rows, router_logits: Rows, weights: ExpertWeights[Matrix, Vector], residual: Rows | None
    ) -> Rows:
        """Computes the weighted sum of each row's chosen experts, and adds it to `residual` if there is one."""
        self._lack("experts")

    def convolve(self, x: Rows, layer: int, convolution: Convolution) -> Rows:
        self._lack("recurrent layers")

    def gated_delta(self, qkv: Rows, gates: Rows, layer: int, weights: DeltaWeights[Vector]) -> Rows:
        """Normalizes the queries and keys, and runs the recurrence. `gates` has each head's strength, then its step."""
        self._lack("recurrent layers")

    def _lack(self, feature: str) -> NoReturn:
        raise UnsupportedModelError(f"The fast path does not implement {feature} on this device.")
