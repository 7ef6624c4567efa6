"""Whether the CPU kernels can run an embedding or reranking model, and the size of its passes. No weights are read."""

from draftmesh.cython_ext.cpu.program import MAX_HEAD_DIM, PAGE_SIZE
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.runners.cpu.loading import cpu_config
from draftmesh.services.worker.settings import BatchSizes, EngineSettings
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.architecture.specs import AttentionSpec
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.encoders import encoder_config

QUEUE_BYTES = 128 << 20
"""The most memory that the token ids and the results of all waiting requests take."""

_HEAD_DIM_STEP = 16  # A head must be a whole number of the widest SIMD vectors.
_LEAST_PASS_TOKENS, _THREAD_PASS_TOKENS, _MOST_PASS_TOKENS = 512, 64, 4096


def embedding_config(files: ModelFiles) -> EncoderConfig | DecoderConfig:
    """Returns the configuration of an embedding or reranking model, or raises if the CPU kernels cannot run it."""
    pooling = files.encoder.pooling
    if encoder := encoder_config(files.config, files.path):
        if encoder.head_dim % _HEAD_DIM_STEP or encoder.head_dim > MAX_HEAD_DIM:
            raise UnsupportedModelError(
                f"An encoder needs a head size that is a multiple of {_HEAD_DIM_STEP} up to {MAX_HEAD_DIM}, "
                f"but {files.path} has {encoder.head_dim}."
            )
        return encoder
    decoder = cpu_config(files)
    if pooling != "last":
        raise UnsupportedModelError(f"A decoder is pooled by its last token, but {files.path} asks for {pooling!r}.")
    if not all(isinstance(spec, AttentionSpec) and spec.window is None for spec in decoder.mixers()):
        raise UnsupportedModelError(
            f"{files.path} has sliding windows, which embedding and reranking do not implement."
        )
    return decoder


def longest_input(files: ModelFiles, settings: EngineSettings) -> int:
    """--max-model-len only lowers this, since it may be meant for a larger model of the same mesh."""
    return min(files.encoder.max_length, settings.max_model_len or files.encoder.max_length)


def encoder_batch(settings: EngineSettings) -> BatchSizes:
    """The size of an encoder's pass. An input that is longer has a pass to itself.

    A small pass stays in the processor's caches and keeps a query's wait short, but every thread needs a share.
    """
    tokens = min(max(_LEAST_PASS_TOKENS, _THREAD_PASS_TOKENS * settings.thread_count), _MOST_PASS_TOKENS)
    return settings.batch(BatchSizes(tokens, tokens // 4))


def encoder_buffer_bytes(config: EncoderConfig, settings: EngineSettings, length: int) -> int:
    """The most memory that an encoder's activations take, with inputs of up to `length` tokens."""
    tokens, texts = encoder_batch(settings)
    hidden, inner, rows = config.hidden_size, config.intermediate_size, max(tokens, length)
    floats, quantized, keys_and_values = 5 * hidden + inner, 3 * (hidden + inner) // 2, 3 * hidden
    return 4 * (rows * (floats + quantized) + (rows + texts * PAGE_SIZE) * keys_and_values)
