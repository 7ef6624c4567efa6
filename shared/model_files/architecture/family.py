"""What one file in `families` declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys

Config = dict[str, Any]
"""Keys and values of config.json."""
Metadata = dict[str, object]
"""Keys and values of a GGUF's header."""


@dataclass(frozen=True, kw_only=True)
class OllamaQuirks:
    """How a GGUF from Ollama's converter differs from one that llama.cpp's converter wrote."""

    architecture: str | None = None
    """Ollama's name for the architecture, if it has its own."""
    renamed_keys: Mapping[str, str] = field(default_factory=dict)
    """Maps Ollama's metadata keys to llama.cpp's."""
    renamed_tensors: Mapping[str, str] = field(default_factory=dict)
    """Maps Ollama's tensor names to llama.cpp's, both without the prefix of their block."""
    repair: Callable[[Metadata, GgufHeader], None] = lambda metadata, header: None
    """Corrects the renamed metadata in place, given the file's own header. It also sees llama.cpp's files."""


@dataclass(frozen=True, kw_only=True)
class GgufArchitecture:
    """How one of llama.cpp's architectures differs from the keys and tensors that all of them share."""

    model_type: str
    own_keys: Callable[[ArchitectureKeys, Config], Config] = lambda keys, config: {}
    """Returns the family's own keys of config.json, given the common ones. The result is part of `weights_id`."""
    is_head: bool = False
    """The file holds a draft head. It may lack an embedding, and may count all its layers as MTP layers."""
    is_encoder: bool = False
    """The file holds a BERT or one of its relatives, whose common keys are those of `EncoderConfig`."""
    has_experts: bool = False
    has_unequal_layers: bool = False
    """The file may list a size for each layer."""
    has_paired_rows: bool = False
    """The converter reorders the query and key rows, so that RoPE rotates neighbouring elements together."""
    has_fused_mlp: bool = False
    """The tensor `ffn_up` holds the gate projection too."""
    convention: Convention = field(default_factory=Convention)
    ollama: OllamaQuirks = field(default_factory=OllamaQuirks)


@dataclass(frozen=True, kw_only=True)
class Family:
    configs: Mapping[str, type[DecoderConfig]]
    """The family's configuration classes, by the `model_type` in config.json. A head, never served, lists none."""
    encoders: Mapping[str, type[EncoderConfig]] = field(default_factory=dict)
    """The same for encoders, which embed or rerank."""
    multimodal: Mapping[str, str] = field(default_factory=dict)
    """Maps each multimodal `model_type` to that of the text model which is served, unless `text_config` names one."""
    gguf: Mapping[str, GgufArchitecture] = field(default_factory=dict)
    """The family's GGUF architectures, by `general.architecture`."""
