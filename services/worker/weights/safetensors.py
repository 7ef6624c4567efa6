"""The tensors of a model folder."""

from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from draftmesh.services.worker.weights.base import Checkpoint, Weight, storage_dtype
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.model_files.folder import read_json


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        storage_dtype("BF16")  # safetensors asks numpy for it by name.
        index = folder / "model.safetensors.index.json"
        files = set(read_json(index, _WeightIndex).weight_map.values()) if index.exists() else {"model.safetensors"}
        self._files: dict[str, Path] = {}
        for path in (folder / name for name in files):
            try:
                with safe_open(path, "np") as file:
                    self._files.update(dict.fromkeys(file.keys(), path))
            except (OSError, SafetensorError) as error:
                raise DraftmeshError(f"Cannot read the weights in {path}: {error}.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Weight:
        if name not in self._files:
            raise DraftmeshError(f"The model's weights lack {name}.")
        with safe_open(self._files[name], "np") as file:  # Mapped anew, so that what was read does not stay resident.
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise DraftmeshError(f"The weight {name} has the shape {tensor.shape}, but config.json implies {shape}.")
        return Weight.of(tensor)
