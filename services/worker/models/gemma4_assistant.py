"""Gemma 4's assistant. It stores no keys or values, so its rows are independent of each other."""

from typing import Generic

from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.models.kernels import Matrix, Rows, Vector
from draftmesh.services.worker.models.layers.blocks import SandwichBlock
from draftmesh.services.worker.models.loader import Loader
from draftmesh.shared.model_files.families.gemma4_assistant import Gemma4AssistantConfig


class Gemma4Assistant(Generic[Rows, Matrix, Vector]):
    """Reads a token and the state before it, which is the served model's for real text and its own after a guess.

    With centroids, `forward` gives their logits, and the caller scores the best clusters' tokens from `normed`.
    """

    normed: Rows

    def __init__(self, load: Loader[Rows, Matrix, Vector], config: Gemma4AssistantConfig, embedding: Matrix) -> None:
        """`embedding` is the served model's. The assistant's own is only its output matrix."""
        self.hidden: dict[int, Rows] = {}
        """After `forward`, the states that follow the rows, in the width of the served model."""
        self._kernels, self._embedding = load.kernels, embedding
        size, self._served_size = config.hidden_size, config.backbone_hidden_size
        self._input_projection = load.linear("pre_projection", size, 2 * self._served_size)
        self._blocks = [
            SandwichBlock(load.within(f"model.layers.{index}"), index, config.sandwich())
            for index in range(config.num_hidden_layers)
        ]
        self._norm = load.norm("model.norm")
        self._output_projection = load.linear("post_projection", self._served_size, size)
        if config.use_ordered_embeddings:
            centroids = load.read("masked_embedding.centroids.weight", config.num_centroids, size)
            self._output = load.vocabulary_matrix(centroids)
        else:
            self._output = load.matrix(load.output_weight())

    def forward(self) -> Rows:
        kernels = self._kernels
        both = kernels.embed_beside_hidden(self._embedding, self._served_size)
        [hidden] = kernels.output_rows(kernels.linear(both, self._input_projection))
        for block in self._blocks:
            block.finish(hidden, block.mix(hidden))
        self.normed = kernels.rms_norm(hidden, self._norm)
        self.hidden[LAST_LAYER] = kernels.keep(kernels.linear(self.normed, self._output_projection), LAST_LAYER)
        return kernels.linear(self.normed, self._output)
