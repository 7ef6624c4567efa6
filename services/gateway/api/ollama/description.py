"""What /api/tags and /api/show say of a model's files. It is read from their headers, and no tokenizer is built."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.prompt.probing import Abilities
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.gguf_header import read_header
from draftmesh.shared.model_files.gguf_vocabulary import FIM_TOKENS

# These values of `general.file_type` name a mix of tensor types. Any other file is named by its commonest type.
_MIXES = {11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M"}
_NORMAL_TOKEN = 1
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults stand for files that the gateway cannot read."""

    format: str = ""
    family: str = "unknown"
    parameters: int = 0
    quantization: str = ""
    layers: int | None = None
    width: int | None = None
    trained_context: int | None = None


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """The defaults stand for a model that does not generate, or for files that the gateway cannot read."""

    chat_template: str = ""
    system: str = ""
    can_think: bool = False
    can_infill: bool = False
    sampling_defaults: dict[str, float] = field(default_factory=dict)


class _StoredTensor(msgspec.Struct):
    """The defaults are for the header's `__metadata__`, which is no tensor."""

    dtype: str = ""
    shape: tuple[int, ...] = (0,)


class _AddedToken(msgspec.Struct):
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def read_architecture(files: ModelFiles) -> Architecture:
    config = files.config | (files.config.get("text_config") or {})
    by_type = Counter[str]()
    for kind, shape in _tensors(files):
        by_type[kind] += math.prod(shape)
    quantization = max(by_type, key=by_type.__getitem__, default="")
    if is_gguf := files.gguf_tensors is not None:
        quantization = _MIXES.get(read_header(files.path).get("general.file_type", int) or 0, quantization)
    encoder = None if files.task == "generate" else files.encoder
    return Architecture(
        format="gguf" if is_gguf else "safetensors",
        family=str(files.config.get("model_type", Architecture.family)),
        parameters=by_type.total(),
        quantization=quantization,
        layers=config.get("num_hidden_layers"),
        width=encoder.dimensions if encoder and files.task == "embed" else config.get("hidden_size"),
        trained_context=encoder.max_length if encoder else config.get("max_position_embeddings"),
    )


def read_prompting(files: ModelFiles) -> Prompting:
    if files.task != "generate":
        return Prompting()
    tokens, template = _added_tokens(files), ChatTemplate(files)
    roles = {role for role, names in FIM_TOKENS.items() if not tokens.isdisjoint(names)} | files.fim_token_ids.keys()
    return Prompting(
        chat_template=template.source or "",
        system=files.preset.system,
        can_think=bool(template.source and Abilities(template, tokens, files.response_template).format.reasoning),
        can_infill=roles >= {"fim_pre", "fim_suf", "fim_mid"} or tokens >= {"[SUFFIX]", "[PREFIX]"},
        sampling_defaults=files.sampling_defaults,
    )


def _tensors(files: ModelFiles) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each tensor's type and shape."""
    if files.gguf_tensors is not None:
        yield from ((tensor.type, tensor.shape) for tensor in files.gguf_tensors.values())
        return
    with suppress(DraftmeshError, OSError, msgspec.DecodeError):  # A gateway needs no weights, and may have none.
        for path in files.weight_paths:
            yield from ((tensor.dtype, tensor.shape) for tensor in _safetensors_header(path).values())


def _safetensors_header(path: Path) -> dict[str, _StoredTensor]:
    with path.open("rb") as file:
        size_bytes = min(int.from_bytes(file.read(8), "little"), _MAX_SAFETENSORS_HEADER_BYTES)
        return msgspec.json.decode(file.read(size_bytes), type=dict[str, _StoredTensor])


def _added_tokens(files: ModelFiles) -> set[str]:
    if files.path.is_dir():
        # Typed decoding skips the vocabulary, which would take several times the file's size.
        data = (files.path / "tokenizer.json").read_bytes()
        return {token.content for token in msgspec.json.decode(data, type=_TokenizerFile).added_tokens}
    header = read_header(files.path)
    tokens, types = header.get("tokenizer.ggml.tokens", list[str]), header.get("tokenizer.ggml.token_type", list[int])
    return {token for token, kind in zip(tokens or (), types or (), strict=False) if kind != _NORMAL_TOKEN}
