"""Qwen3.5's multi-token prediction head: one more layer, which guesses the token after the next."""

from dataclasses import replace

import msgspec
import numpy as np

from draftmesh.cython_ext.cpu.program import COLUMNS, Rows
from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.models.families.qwen3_5 import Qwen35Config
from draftmesh.services.worker.models.layers.blocks import PreNormBlock
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.runners.base import Floats, MtpHead, proposer_settings
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels, Matrices
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import WeightFiles

# The whole output matrix would take several times as long as the layer. BPE numbers tokens roughly by frequency.
DRAFTED_TOKENS = 49152


def has_mtp_head(config: DecoderConfig, weight_files: WeightFiles) -> bool:
    return isinstance(config, Qwen35Config) and config.hidden_size % COLUMNS == 0 and "mtp.fc.weight" in weight_files


def load_mtp_head(
    served: Decoder[Rows, Matrices, Floats],
    load: Loader[Rows, Matrices, Floats],
    settings: EngineSettings,
    instruction_set: str,
) -> MtpHead:
    """`load` is the served model's."""
    config = msgspec.structs.replace(load.config, num_hidden_layers=1, layer_types=["full_attention"])
    quantized = bool(load.quantize or load.weight_files.quantized_formats)
    kernels = CpuKernels(config, load.weight_files, proposer_settings(settings), instruction_set, quantized=quantized)
    load, size = replace(load, config=config, kernels=kernels), config.hidden_size

    scales = np.concatenate([load.norm_values(f"mtp.pre_fc_norm_{part}") for part in ("embedding", "hidden")])
    projection = load.linear("mtp.fc", size, 2 * size)
    block = PreNormBlock(load.within("mtp.layers.0"), 0)
    table = load.read(
        "lm_head.weight" if "lm_head.weight" in load else "model.embed_tokens.weight", config.vocab_size, size
    )
    output = load.vocabulary_matrix(table.take(slice(DRAFTED_TOKENS)))

    inputs, hidden = kernels.embed_with_hidden(served.embedding, kernels.load_vector(scales), projection)
    hidden, mixed = kernels.output_rows(hidden, block.mix(hidden))
    block.finish(hidden, mixed)
    normed = kernels.rms_norm(hidden, load.norm("mtp.norm"))
    return MtpHead(
        model=kernels.as_model(kernels.linear(normed, output), fingerprint=""),
        embedded_tokens=config.vocab_size,
        served_hidden=served.hidden.array,
        inputs=inputs,
        outputs=normed.array,
    )
