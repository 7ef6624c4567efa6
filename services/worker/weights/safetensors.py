"""The tensors of a model folder."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import Checkpoint, Weight, refuse_left_over, storage_dtype

_READABLE = ("F64", "F32", "F16", "BF16")


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, paths: list[Path]) -> None:
        storage_dtype("BF16")  # safetensors asks numpy for it by name.
        self._files: dict[str, Path] = {}
        self._read: set[str] = set()
        for path in paths:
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
            if (dtype := file.get_slice(name).get_dtype()) not in _READABLE:
                raise DraftmeshError(f"The weight {name} is stored as {dtype}, but config.json names no quantization.")
            tensor = file.get_tensor(name)
        self._read.add(name)
        if tensor.shape != shape:
            raise DraftmeshError(f"The weight {name} has the shape {tensor.shape}, but config.json implies {shape}.")
        return Weight.of(tensor)

    def check_all_read(self) -> None:
        refuse_left_over(self._files.keys() - self._read)
