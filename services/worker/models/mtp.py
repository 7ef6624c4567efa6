"""A multi-token prediction (MTP) head: one more layer, which guesses the token after the next."""

from typing import Generic

import msgspec
import numpy as np

from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.models.kernels import Matrix, Rows, Vector
from draftmesh.services.worker.models.layers.blocks import PreNormBlock
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.weights.base import WeightFiles
from draftmesh.shared.model_files.architecture.config import DecoderConfig

# The head scores only this many tokens, because the whole output matrix would take several times as long as its layer.
# BPE numbers tokens roughly by frequency, so these are the common ones.
_DRAFTED_TOKENS = 49152


def mtp_config(config: DecoderConfig, weight_files: WeightFiles) -> DecoderConfig | None:
    """The configuration of the model's MTP head, or None if the model has no head."""
    if not (config.may_have_mtp_head and "mtp.fc.weight" in weight_files):
        return None
    return msgspec.structs.replace(config, num_hidden_layers=1, layer_types=["full_attention"])


class MtpHead(Generic[Rows, Matrix, Vector]):
    def __init__(self, load: Loader[Rows, Matrix, Vector], embedding: Matrix) -> None:
        """`load` has the head's own configuration and kernels. `embedding` is shared with the served model."""
        self.hidden: dict[int, Rows] = {}
        """After `forward`, the head's last hidden states. Only the output rows have them."""
        self._kernels, self._embedding, size = load.kernels, embedding, load.config.hidden_size
        scales = [load.norm_values(f"mtp.pre_fc_norm_{part}") for part in ("embedding", "hidden")]
        self._input_norms = load.kernels.load_vector(np.concatenate(scales))
        self._projection = load.linear("mtp.fc", size, 2 * size)
        self._block = PreNormBlock(load.within("mtp.layers.0"), 0)
        self._norm = load.norm("mtp.norm")
        self._output = load.vocabulary_matrix(load.output_weight().take(slice(_DRAFTED_TOKENS)))

    def forward(self) -> Rows:
        kernels = self._kernels
        hidden = kernels.embed_with_hidden(self._embedding, self._input_norms, self._projection)
        hidden, mixed = kernels.output_rows(hidden, self._block.mix(hidden))
        self._block.finish(hidden, mixed)
        normed = self.hidden[LAST_LAYER] = kernels.rms_norm(hidden, self._norm)
        return kernels.linear(normed, self._output)
