"""Whole layers. Each runs in two halves, and between them the decoder may drop the rows that need no logits."""

from typing import Generic

import numpy as np

from draftmesh.services.worker.models.kernels import Matrix, Rows, Vector
from draftmesh.services.worker.models.layers.attention import Attention
from draftmesh.services.worker.models.layers.mlp import Experts, Mlp
from draftmesh.services.worker.models.layers.recurrent import GatedDelta, ShortConvolution
from draftmesh.services.worker.models.loader import Loader
from draftmesh.shared.model_files.architecture.specs import (
    GELU,
    AttentionSpec,
    ConvolutionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    SandwichSpec,
)


class _Block(Generic[Rows, Matrix, Vector]):
    def __init__(self, load: Loader[Rows, Matrix, Vector], index: int) -> None:
        self._kernels = load.kernels
        self._input_norm = load.norm("input_layernorm")
        self._mixer: (
            Attention[Rows, Matrix, Vector] | GatedDelta[Rows, Matrix, Vector] | ShortConvolution[Rows, Matrix, Vector]
        )
        match spec := load.config.mixer(index):
            case AttentionSpec():
                self._mixer = Attention(load, index, spec)
            case GatedDeltaSpec():
                self._mixer = GatedDelta(load, index, spec)
            case ConvolutionSpec():
                self._mixer = ShortConvolution(load, index, spec)
        self._post_attention_norm = load.norm("post_attention_layernorm")

    def mix(self, hidden: Rows) -> Rows:
        """Runs the first half of the layer, which is the only one that looks at other tokens."""
        return self._mixer(self._kernels.rms_norm(hidden, self._input_norm))


class PreNormBlock(_Block[Rows, Matrix, Vector]):
    """Llama's layer, which has a norm before the mixer and before the MLP."""

    def __init__(self, load: Loader[Rows, Matrix, Vector], index: int) -> None:
        super().__init__(load, index)
        spec, load = load.config.experts(index), load.within("mlp")
        self._mlp = Experts(load, spec) if spec else Mlp(load, load.config.mlp_size(index))

    def finish(self, hidden: Rows, mixed: Rows) -> None:
        self._kernels.add_linear(hidden, mixed, self._mixer.output)
        self._mlp.add_to(hidden, self._kernels.rms_norm(hidden, self._post_attention_norm))


class SandwichBlock(_Block[Rows, Matrix, Vector]):
    """Gemma's layer, which has a norm before and after both the mixer and the MLP."""

    def __init__(self, load: Loader[Rows, Matrix, Vector], index: int, spec: SandwichSpec) -> None:
        super().__init__(load, index)
        hidden, size = load.config.hidden_size, spec.per_layer_size
        self._mlp = Mlp(load.within("mlp"), load.config.mlp_size(index))
        self._mlp_norms = load.norm("pre_feedforward_layernorm"), load.norm("post_feedforward_layernorm")
        self._experts = _ExpertsBeside(load, experts) if (experts := load.config.experts(index)) else None
        self._scalar = float(load.values("layer_scalar", 1)[0]) if spec.has_layer_scalars else 1.0
        if size:
            self._own_columns = index * size, size
            self._own_gate = load.linear("per_layer_input_gate", size, hidden)
            self._own_output = load.linear("per_layer_projection", hidden, size)
            self._own_norm = load.norm("post_per_layer_input_norm")

    def finish(self, hidden: Rows, mixed: Rows, per_layer: Rows | None = None) -> None:
        kernels, (before, after) = self._kernels, self._mlp_norms
        kernels.add_norm(hidden, kernels.linear(mixed, self._mixer.output), self._post_attention_norm)
        sparse = self._experts(hidden) if self._experts else None
        output = kernels.linear(self._mlp.inner(kernels.rms_norm(hidden, before)), self._mlp.down)
        if self._experts and sparse is not None:
            output = self._experts.sum(output, sparse)
        kernels.add_norm(hidden, output, after, self._scalar if per_layer is None else 1.0)
        if per_layer is not None:
            own = kernels.gate(
                kernels.columns(per_layer, *self._own_columns), kernels.linear(hidden, self._own_gate), GELU
            )
            kernels.add_norm(hidden, kernels.linear(own, self._own_output), self._own_norm, self._scalar)


class _ExpertsBeside(Generic[Rows, Matrix, Vector]):
    """Gemma 4's experts, which run beside the dense MLP with norms of their own."""

    def __init__(self, load: Loader[Rows, Matrix, Vector], spec: ExpertsSpec) -> None:
        self._kernels, hidden = load.kernels, load.config.hidden_size
        scales = load.kernels.load_vector(load.values("router.per_expert_scale", spec.count))
        self._experts = Experts(load.within("mlp"), spec, scales)
        self._router_norm = load.kernels.load_vector(load.values("router.scale", hidden) * hidden**-0.5)
        self._input_norm = load.norm("pre_feedforward_layernorm_2")
        self._output_norms = load.norm("post_feedforward_layernorm_1"), load.norm("post_feedforward_layernorm_2")

    def __call__(self, hidden: Rows) -> Rows:
        kernels = self._kernels
        logits = kernels.linear(kernels.rms_norm(hidden, self._router_norm), self._experts.router)
        return kernels.experts(kernels.rms_norm(hidden, self._input_norm), logits, self._experts.weights, None)

    def sum(self, dense: Rows, sparse: Rows) -> Rows:
        total = self._kernels.rms_norm(dense, self._output_norms[0])
        self._kernels.add_norm(total, sparse, self._output_norms[1])
        return total


class PerLayerEmbedding(Generic[Rows, Matrix, Vector]):
    def __init__(self, load: Loader[Rows, Matrix, Vector], size: int) -> None:
        self._kernels, self._size, config = load.kernels, size, load.config
        width = config.num_hidden_layers * size
        self._table = load.vocabulary_matrix(load.read("embed_tokens_per_layer.weight", config.vocab_size, width))
        self._projection = load.linear("per_layer_model_projection", width, config.hidden_size)
        norm = load.norm_values("per_layer_projection_norm", size)
        self._norm = load.kernels.load_vector(np.tile(norm, config.num_hidden_layers))

    def __call__(self, embedded: Rows) -> Rows:
        projected = self._kernels.linear(embedded, self._projection)
        return self._kernels.embed_per_layer(self._table, projected, self._norm, self._size)
