"""Reading a model folder's weights, without torch."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches numpy, and so safetensors, the bfloat16 type
import msgspec
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.model_files.folder import read_json


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """Tensors by name. Each read maps its file anew, so that what was read does not stay resident."""

    def __init__(self, folder: Path) -> None:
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

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        if name not in self._files:
            raise DraftmeshError(f"The model's weights lack {name}.")
        with safe_open(self._files[name], "np") as file:
            tensor: NDArray[Any] = file.get_tensor(name)
        if tensor.shape != shape:
            raise DraftmeshError(f"The weight {name} has the shape {tensor.shape}, but config.json implies {shape}.")
        return tensor
