"""The tensors of a model folder."""

import re
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import Weight, WeightFiles, refuse_left_over, storage_dtype

_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_MXFP4_PARTS = ("_proj_blocks", "_proj_scales")
_READABLE = ("F64", "F32", "F16", "BF16")
_TOKEN_IDS = ("d2t", "token_ordering")


def _text_model_name(stored: str) -> str:
    return _TEXT_MODEL.sub("", stored)


class SafetensorsWeights(WeightFiles):
    def __init__(self, paths: list[Path], rename: Callable[[str], str] = _text_model_name) -> None:
        storage_dtype("BF16")  # This registers bfloat16, which safetensors looks up in numpy by name.
        self._files: dict[str, tuple[Path, str]] = {}
        """Maps each tensor's name in a text-only model to its file and its name in that file."""
        self._read: set[str] = set()
        for path in paths:
            try:
                with safe_open(path, "np") as file:
                    names = file.keys()
                self._files |= {rename(name): (path, name) for name in names}
            except (OSError, SafetensorError) as error:
                raise DraftmeshError(f"Cannot read the weights in {path}: {error}.") from None
        if any(name.endswith(_MXFP4_PARTS) for name in self._files):
            self.quantized_formats = frozenset({"MXFP4"})

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Weight:
        if name not in self._files:
            raise DraftmeshError(f"The model's weights lack {name}.")
        integers = ("U8",) if name.endswith(_MXFP4_PARTS) else ("I32", "I64") if name.endswith(_TOKEN_IDS) else ()
        path, stored_name = self._files[name]
        # The file is mapped anew for each tensor, so that what was read does not stay resident.
        with safe_open(path, "np") as file:
            if (dtype := file.get_slice(stored_name).get_dtype()) not in (integers or _READABLE):
                raise DraftmeshError(f"The weight {name} is stored as {dtype}, but config.json names no quantization.")
            tensor = file.get_tensor(stored_name)
        self._read.add(name)
        if tensor.shape != shape:
            raise DraftmeshError(f"The weight {name} has the shape {tensor.shape}, but config.json implies {shape}.")
        return Weight(dtype, shape, tensor) if integers else Weight.of(tensor)

    def discard(self, name: str) -> None:
        self._read.add(name)

    def check_all_read(self) -> None:
        refuse_left_over(self._files.keys() - self._read)
