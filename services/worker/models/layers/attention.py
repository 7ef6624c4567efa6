"""Attention, up to its output projection."""

from typing import Generic

import numpy as np

from draftmesh.services.worker.models.kernels import HeadWeights, Matrix, Rows, Vector
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.models.rope import head_order
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files.architecture.specs import SIGMOID, AttentionSpec


class Attention(Generic[Rows, Matrix, Vector]):
    def __init__(self, load: Loader[Rows, Matrix, Vector], index: int, spec: AttentionSpec, inputs: int = 0) -> None:
        """`inputs` is the width of the layer's input, if that is not the hidden size."""
        load = load.within("self_attn")
        self._kernels, self._index, self._spec = load.kernels, index, spec
        hidden, heads, dim = load.config.hidden_size, load.config.num_attention_heads, spec.head_dim
        self._order = head_order(spec.rope, dim) if spec.rope else np.arange(dim)
        sizes = {"q_proj": heads * dim * (1 + spec.has_gate)}
        if spec.reads_layer is None:
            sizes |= dict.fromkeys(["k_proj"] if spec.values_are_keys else ["k_proj", "v_proj"], spec.kv_heads * dim)
        else:  # Some files still hold the key and value weights that such a layer never uses.
            for name in ("k_proj", "v_proj", "k_norm"):
                load.discard(f"{name}.weight")
        weights = self._arrange(load.projections("qkv_proj", inputs or hidden, **sizes))
        bias = None
        if spec.has_qkv_bias:
            biases = self._arrange([load.read(f"{name}.bias", size) for name, size in sizes.items()])
            bias = np.concatenate([each.values() for each in biases])
        self._projection = load.matrix(*weights, bias=bias)
        self._gate_columns = sum(weight.shape[0] for weight in weights[:-1]), heads * dim

        def head_norm(name: str) -> Vector:
            return load.kernels.load_vector(load.norm_values(name, dim)[self._order])

        self._heads = HeadWeights(
            query_norm=head_norm("q_norm") if spec.has_head_norms else None,
            key_norm=head_norm("k_norm") if spec.has_head_norms and spec.reads_layer is None else None,
            value_norm=load.kernels.load_vector(np.ones(dim)) if spec.has_value_norm else None,
            sinks=load.kernels.load_vector(load.values("sinks", heads)) if spec.has_sinks else None,
        )
        self.output = load.linear("o_proj", hidden, heads * dim, has_bias=spec.has_output_bias)

    def __call__(self, x: Rows) -> Rows:
        kernels = self._kernels
        projected = kernels.linear(x, self._projection)
        attended = kernels.attention(projected, self._index, self._spec, self._heads)
        if self._spec.has_gate:
            return kernels.gate(attended, kernels.columns(projected, *self._gate_columns), SIGMOID)
        return attended

    def _arrange(self, stored: list[Weight]) -> list[Weight]:
        """Orders the projections as the kernels take them: queries, keys, values, and then any gates."""
        spec, (queries, *keys_and_values) = self._spec, stored
        gates = []
        if spec.has_gate:  # Each head's gate follows its query.
            rows = np.arange(queries.shape[0]).reshape(-1, 2, spec.head_dim)
            queries, *gates = (queries.take(rows[:, half].ravel()) for half in (0, 1))
        rotated = [self._in_head_order(weight) for weight in (queries, *keys_and_values[:1])]
        return rotated + keys_and_values[-1:] + gates

    def _in_head_order(self, weight: Weight) -> Weight:
        if np.array_equal(self._order, np.arange(self._spec.head_dim)):
            return weight
        return weight.take(np.arange(weight.shape[0]).reshape(-1, self._spec.head_dim)[:, self._order].ravel())
