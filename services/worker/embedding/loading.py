"""Loading an embedding or reranking model."""

import structlog

from draftmesh.services.worker.embedding.decoder_runner import DecoderRunner
from draftmesh.services.worker.embedding.encoder_runner import EncoderRunner
from draftmesh.services.worker.embedding.runner import EmbeddingRunner
from draftmesh.services.worker.runners.cpu.embedding_support import embedding_config
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.base import ModelFiles

log = structlog.get_logger()


def load_embedding_model(files: ModelFiles, settings: EngineSettings) -> EmbeddingRunner:
    # These flags are not refused, since they may be meant for a generating model of the same mesh.
    if settings.device not in (None, "cpu") or settings.implementation == "generic":
        log.warning("using the CPU kernels, which alone run embedding and reranking models")
    config = embedding_config(files)
    if isinstance(config, EncoderConfig):
        return EncoderRunner(files, config, settings)
    return DecoderRunner(files, config, settings)
