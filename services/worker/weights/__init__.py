"""Reading a model's weights, without torch."""

from draftmesh.services.worker.weights.base import WeightFiles
from draftmesh.services.worker.weights.gguf import GgufWeights
from draftmesh.services.worker.weights.safetensors import SafetensorsWeights
from draftmesh.shared.model_files.base import ModelFiles


def open_weights(files: ModelFiles) -> WeightFiles:
    return SafetensorsWeights(files.weight_paths) if files.gguf_tensors is None else GgufWeights(files)
