"""Reading a model's weights, without torch."""

from draftmesh.services.worker.weights.base import Checkpoint
from draftmesh.services.worker.weights.gguf import GgufCheckpoint
from draftmesh.services.worker.weights.safetensors import SafetensorsCheckpoint
from draftmesh.shared.model_files.base import ModelFiles


def open_checkpoint(files: ModelFiles) -> Checkpoint:
    return SafetensorsCheckpoint(files.weight_paths) if files.gguf_tensors is None else GgufCheckpoint(files)
