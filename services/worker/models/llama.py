"""Llama, Mistral, Qwen2, Qwen3 and SmolLM2, defined once over a few kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.models.llama_config import LlamaConfig
from draftmesh.services.worker.weights.base import Checkpoint, Weight

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")


class Kernels(Protocol[Rows, Matrix, Vector]):
    """A device's kernels, with its own types for activations and weights.

    The model's calls are made once and replayed for every batch, so they may not depend on the batch. A result lasts
    until the same kernel is called again. No row's result may depend on the other rows.
    """

    def load_vector(self, values: NDArray[Any]) -> Vector: ...
    def load_gated_matrix(self, gate: Weight, up: Weight) -> Matrix: ...

    def load_matrix(self, weights: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        """Stacks `weights`, whose formats may differ, along their outputs."""

    def embed(self, table: Matrix) -> Rows: ...
    def rms_norm(self, x: Rows, scale: Vector) -> Rows: ...
    def linear(self, x: Rows, weight: Matrix) -> Rows: ...

    def add_linear(self, residual: Rows, x: Rows, weight: Matrix) -> None:
        """residual += linear(x)"""

    def gated_linear(self, x: Rows, weight: Matrix) -> Rows:
        """silu(gate(x)) * up(x)"""

    def attention(self, qkv: Rows, layer: int, query_norm: Vector | None, key_norm: Vector | None) -> Rows:
        """Applies the batch's moves, rotates queries and keys, stores keys and values, and attends."""

    def output_rows(self, *xs: Rows) -> tuple[Rows, ...]:
        """Keeps the rows whose logits are wanted."""


@dataclass(frozen=True, kw_only=True)
class _Layer(Generic[Matrix, Vector]):
    attention_norm: Vector
    qkv: Matrix
    query_norm: Vector | None
    key_norm: Vector | None
    attention_out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


class Llama(Generic[Rows, Matrix, Vector]):
    def __init__(self, config: LlamaConfig, checkpoint: Checkpoint, kernels: Kernels[Rows, Matrix, Vector]) -> None:
        self._kernels = kernels
        self._embedding, self._head = _load_tables(config, checkpoint, kernels)
        self._layers = [_load_layer(config, checkpoint, kernels, index) for index in range(config.num_hidden_layers)]
        self._norm = kernels.load_vector(checkpoint.read("model.norm.weight", config.hidden_size).values())
        checkpoint.check_all_read()

    def forward(self) -> Rows:
        kernels = self._kernels
        hidden = kernels.embed(self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = kernels.linear(kernels.rms_norm(hidden, layer.attention_norm), layer.qkv)
            attended = kernels.attention(qkv, index, layer.query_norm, layer.key_norm)
            if layer is self._layers[-1]:  # Every key and value is stored now, so the other rows are done.
                hidden, attended = kernels.output_rows(hidden, attended)
            kernels.add_linear(hidden, attended, layer.attention_out)
            gated = kernels.gated_linear(kernels.rms_norm(hidden, layer.mlp_norm), layer.gate_up)
            kernels.add_linear(hidden, gated, layer.down)
        return kernels.linear(kernels.rms_norm(hidden, self._norm), self._head)


def _load_tables(
    config: LlamaConfig, checkpoint: Checkpoint, kernels: Kernels[Rows, Matrix, Vector]
) -> tuple[Matrix, Matrix]:
    """The embedding and the output matrix. As in transformers, two that differ are never tied."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    if config.tie_word_embeddings:
        names = [name for name in names if name in checkpoint] or names
    weights = [checkpoint.read(name, config.vocab_size, config.hidden_size) for name in names]
    embedding = kernels.load_matrix(weights[:1])
    if len(weights) == 1 or (config.tie_word_embeddings and np.array_equal(weights[0].blocks, weights[1].blocks)):
        return embedding, embedding
    return embedding, kernels.load_matrix(weights[1:])


def _load_layer(
    config: LlamaConfig, checkpoint: Checkpoint, kernels: Kernels[Rows, Matrix, Vector], index: int
) -> _Layer[Matrix, Vector]:
    prefix = f"model.layers.{index}"
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim

    def weight(name: str, *shape: int) -> Weight:
        return checkpoint.read(f"{prefix}.{name}.weight", *shape)

    def norm(name: str, size: int) -> Vector:
        return kernels.load_vector(weight(name, size).values())

    def projection(inputs: int, **outputs: int) -> Matrix:
        """Several attention projections of one input, stacked into one matrix."""
        stacked = [weight(f"self_attn.{name}", size, inputs) for name, size in outputs.items()]
        biases = {f"{prefix}.self_attn.{name}.bias": size for name, size in outputs.items()}
        if not config.has_bias(*outputs):
            return kernels.load_matrix(stacked)
        return kernels.load_matrix(
            stacked, np.concatenate([checkpoint.read(*bias).values() for bias in biases.items()])
        )

    def head_norm(name: str) -> Vector | None:
        return norm(f"self_attn.{name}", head_dim) if config.model_type == "qwen3" else None

    return _Layer(
        attention_norm=norm("input_layernorm", hidden),
        qkv=projection(hidden, q_proj=queries, k_proj=keys, v_proj=keys),
        query_norm=head_norm("q_norm"),
        key_norm=head_norm("k_norm"),
        attention_out=projection(queries, o_proj=hidden),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=kernels.load_gated_matrix(weight("mlp.gate_proj", inner, hidden), weight("mlp.up_proj", inner, hidden)),
        down=kernels.load_matrix([weight("mlp.down_proj", hidden, inner)]),
    )
