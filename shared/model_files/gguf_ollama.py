"""GGUFs from Ollama's converter, restated with the keys and tensor names of llama.cpp's.

The differences are those that Ollama lists in its llama/compat/llama-ollama-compat.cpp, and those that its own engine
corrected in published files. A file from llama.cpp's converter passes through unchanged. Each family
states its own differences, as `OllamaQuirks`.
"""

import re
from dataclasses import replace

from draftmesh.shared.model_files.base import GgufTensor
from draftmesh.shared.model_files.families import GGUF_ARCHITECTURES
from draftmesh.shared.model_files.gguf_header import GgufHeader

# Ollama keeps the vision and audio encoders, their projector and an MTP head in the model's file.
_NOT_THE_TEXT_MODEL = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_BLOCK_TENSOR = re.compile(r"(blk\.\d+\.)(.+)")


def restate_metadata(header: GgufHeader) -> GgufHeader:
    metadata, stated = dict(header.metadata), header.metadata.get("general.architecture")
    for name, architecture in GGUF_ARCHITECTURES.items():
        quirks = architecture.ollama
        if stated not in (name, quirks.architecture or name):
            continue
        if stated != name:
            metadata = {re.sub(rf"^{stated}\.", f"{name}.", key): value for key, value in metadata.items()}
            metadata["general.architecture"] = name
        for ollamas, standard in quirks.renamed_keys.items():
            if ollamas in metadata:
                metadata.setdefault(standard, metadata.pop(ollamas))
        quirks.repair(metadata, header)
    return replace(header, metadata=metadata)


def restate_tensors(architecture: str | None, tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Returns the text model's tensors under llama.cpp's names, and leaves out all others."""
    known = GGUF_ARCHITECTURES.get(architecture or "")
    renamed = known.ollama.renamed_tensors if known else {}

    def standard_name(name: str) -> str:
        match = _BLOCK_TENSOR.fullmatch(name)
        return match[1] + renamed.get(match[2], match[2]) if match else name

    return {standard_name(name): tensor for name, tensor in tensors.items() if not name.startswith(_NOT_THE_TEXT_MODEL)}
