"""An EAGLE-3 head, as two networks: one fuses the served model's hidden states, and the other guesses from that."""

from typing import Generic

import numpy as np

from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.models.kernels import Matrix, Rows, Vector
from draftmesh.services.worker.models.layers.attention import Attention
from draftmesh.services.worker.models.layers.mlp import Mlp
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files.families.eagle3 import Eagle3Config


class Eagle3Fusion(Generic[Rows, Matrix, Vector]):
    """Reads a token's states at the target layers, side by side. In place of logits, it gives one state."""

    def __init__(self, load: Loader[Rows, Matrix, Vector], config: Eagle3Config) -> None:
        self.hidden: dict[int, Rows] = {}
        self._kernels, size, count = load.kernels, config.target_hidden_size, len(config.target_layers)
        self._width = count * size
        self._norm: tuple[Vector, int] | None = None
        if config.norm_before_fc:
            self._norm = load.kernels.load_vector(load.norm_values("input_norm", self._width)), self._width
        elif config.fc_norm:
            scales = [load.norm_values(f"fc_norm.{index}", size) for index in range(count)]
            self._norm = load.kernels.load_vector(np.concatenate(scales)), size
        # A few channels of a residual stream are far larger than the rest, so this matrix suffers from rounding too.
        self._projection = load.vocabulary_matrix(load.read("fc.weight", config.hidden_size, self._width))

    def forward(self) -> Rows:
        states = self._kernels.input_hidden(self._width)
        if self._norm:
            states = self._kernels.group_norm(states, *self._norm)
        return self._kernels.linear(states, self._projection)


class Eagle3Layer(Generic[Rows, Matrix, Vector]):
    """Reads a token and the state before it, which is a fused one for real text and the layer's own after a guess."""

    def __init__(
        self, load: Loader[Rows, Matrix, Vector], config: Eagle3Config, embedding: Matrix, output: Weight
    ) -> None:
        self.hidden: dict[int, Rows] = {}
        """After `forward`, the states that follow the output rows."""
        self._kernels, self._config, self._embedding = load.kernels, config, embedding
        layer = load.within("model.layers.0")
        scales = [layer.norm_values(name) for name in ("input_layernorm", "hidden_norm")]
        self._input_norms = load.kernels.load_vector(np.concatenate(scales))
        self._attention = Attention(layer, 0, config.mixer(0), inputs=2 * config.hidden_size)
        self._mlp_norm = layer.norm("post_attention_layernorm")
        self._mlp = Mlp(layer.within("mlp"), config.intermediate_size)
        self._norm = load.norm("model.norm")
        self._output = load.matrix(output)

    def forward(self) -> Rows:
        kernels, config, size = self._kernels, self._config, self._config.hidden_size
        both = kernels.embed_beside_hidden(self._embedding, size)
        normed = kernels.group_norm(both, self._input_norms, size)
        residual = kernels.columns(normed if config.norm_before_residual else both, size, size)
        hidden, attended = kernels.output_rows(residual, self._attention(normed))
        kernels.add_linear(hidden, attended, self._attention.output)
        self._mlp.add_to(hidden, kernels.rms_norm(hidden, self._mlp_norm))
        final = kernels.rms_norm(hidden, self._norm)
        self.hidden[LAST_LAYER] = final if config.norm_output else hidden
        return kernels.linear(final, self._output)
