"""The decoder that all families share."""

from collections.abc import Collection
from typing import Generic

import numpy as np

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.kernels import Kernels, Matrix, Rows, Vector
from draftmesh.services.worker.models.layers.blocks import PerLayerEmbedding, PreNormBlock, SandwichBlock
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.weights.base import WeightFiles
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import AttentionSpec

LAST_LAYER = -1
"""Names the hidden state after the final norm. As in transformers, any other number names that layer's input."""


def check_hidden_layers(hidden_layers: Collection[int], layers: int) -> None:
    if unknown := [layer for layer in hidden_layers if not LAST_LAYER <= layer < layers]:
        raise DraftmeshError(
            f"The hidden states of layer {min(unknown)} are needed, but the model has {layers} layers."
        )


def head_layers(config: DecoderConfig) -> tuple[int, ...]:
    """The layers whose hidden states a trained head reads.

    The last state is tuned to the next token alone, and one from before it knows more about the tokens after that.
    """
    return 5 * config.num_hidden_layers // 6, LAST_LAYER


class Decoder(Generic[Rows, Matrix, Vector]):
    def __init__(
        self,
        config: DecoderConfig,
        weight_files: WeightFiles,
        kernels: Kernels[Rows, Matrix, Vector],
        quantize: str | None = None,
        *,
        hidden_layers: Collection[int] = (),
        output_layers: Collection[int] = (),
        has_logits: bool = True,
    ) -> None:
        """`forward` leaves every row's hidden state at each of `hidden_layers` in `self.hidden`.

        For `output_layers` it may leave only those of the output rows, which does not slow prefill down.
        Without `has_logits`, no output matrix is loaded, and `forward` returns the output rows' last hidden states.
        """
        check_hidden_layers(hidden_layers, config.num_hidden_layers)
        self.hidden: dict[int, Rows] = {}
        self._kept_layers = {*hidden_layers, *output_layers}
        load, sandwich = Loader(config, weight_files, kernels, quantize), config.sandwich()
        self._kernels, self._logit_cap = kernels, config.multipliers().logit_cap
        # The largest tensors load first, because each is in memory twice while it is packed.
        size = sandwich.per_layer_size if sandwich else 0
        self._per_layer = PerLayerEmbedding(load.within("model"), size) if size else None
        self._head: Matrix | None
        self.embedding, self._head = _load_tables(load) if has_logits else (_load_embedding(load), None)
        self._blocks: list[PreNormBlock[Rows, Matrix, Vector] | SandwichBlock[Rows, Matrix, Vector]] = []
        for index in range(config.num_hidden_layers):
            layer = load.within(f"model.layers.{index}")
            self._blocks.append(SandwichBlock(layer, index, sandwich) if sandwich else PreNormBlock(layer, index))
        norm = load.norm_values("model.norm")
        self._norm = kernels.load_vector(norm)
        self._logits_norm = kernels.load_vector(norm * np.float32(config.multipliers().logits))
        last_to_store = max(
            index
            for index, spec in enumerate(config.mixers())
            if not isinstance(spec, AttentionSpec) or spec.reads_layer is None
        )
        # Once a row has written the cache for the last time, only logits or hidden states can need more of it.
        self._last_with_all_rows = None if LAST_LAYER in hidden_layers else max([last_to_store, *hidden_layers])
        weight_files.check_all_read()

    def forward(self) -> Rows:
        kernels = self._kernels
        hidden = kernels.embed(self.embedding)
        extra = [self._per_layer(hidden)] if self._per_layer else []
        for index, block in enumerate(self._blocks):
            mixed = block.mix(hidden)
            if index in self._kept_layers:
                self.hidden[index] = kernels.keep(hidden, index)
            if index == self._last_with_all_rows:
                hidden, mixed, *extra = kernels.output_rows(hidden, mixed, *extra)
            block.finish(hidden, mixed, *extra)
        if LAST_LAYER in self._kept_layers:
            self.hidden[LAST_LAYER] = kernels.keep(kernels.rms_norm(hidden, self._norm), LAST_LAYER)
        if self._last_with_all_rows is None:
            [hidden] = kernels.output_rows(hidden)
        if self._head is None:
            return kernels.rms_norm(hidden, self._norm)
        normed = kernels.rms_norm(hidden, self._logits_norm)
        if self._logit_cap:
            return kernels.capped_linear(normed, self._head, self._logit_cap)
        return kernels.linear(normed, self._head)


def _load_embedding(load: Loader[Rows, Matrix, Vector]) -> Matrix:
    load.discard("lm_head.weight")
    size = load.config.vocab_size, load.config.hidden_size
    return load.vocabulary_matrix(load.read("model.embed_tokens.weight", *size))


def _load_tables(load: Loader[Rows, Matrix, Vector]) -> tuple[Matrix, Matrix]:
    """Loads the embedding and the output matrix. As in transformers, they are never tied if their values differ."""
    config, names = load.config, ["model.embed_tokens.weight", "lm_head.weight"]
    if config.tie_word_embeddings:
        names = [name for name in names if name in load] or names
    weights = [load.read(name, config.vocab_size, config.hidden_size) for name in names]
    if config.tie_word_embeddings and len(weights) == 2 and np.array_equal(weights[0].blocks, weights[1].blocks):
        weights.pop()
    embedding = load.vocabulary_matrix(weights.pop(0))
    return embedding, load.vocabulary_matrix(weights[0]) if weights else embedding
