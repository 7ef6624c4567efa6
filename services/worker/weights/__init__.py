"""Reading a model's weights, without torch."""

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import Checkpoint
from draftmesh.services.worker.weights.gguf import GgufCheckpoint
from draftmesh.services.worker.weights.quantizing import QuantizingCheckpoint
from draftmesh.services.worker.weights.safetensors import SafetensorsCheckpoint
from draftmesh.shared.model_files.base import ModelFiles


def open_checkpoint(files: ModelFiles, quantize: str | None = None) -> Checkpoint:
    if files.gguf_tensors is None:
        checkpoint = SafetensorsCheckpoint(files.weight_paths)
        return QuantizingCheckpoint(checkpoint, quantize.upper()) if quantize else checkpoint
    if quantize:
        raise DraftmeshError("--quantize applies to safetensors; a GGUF file is served in the types that it has.")
    return GgufCheckpoint(files)
