"""Reading a published head's configuration, and fitting it to the served model. No weights are read."""

from typing import NoReturn

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.families.eagle3 import Eagle3Config
from draftmesh.shared.model_files.families.gemma import Gemma4Config
from draftmesh.shared.model_files.families.gemma4_assistant import Gemma4AssistantConfig
from draftmesh.shared.model_files.head_kinds import HeadKind

HeadConfig = Eagle3Config | Gemma4AssistantConfig

# Vocabularies may differ by this share, because converters drop rows of padding and fine-tunes add tokens.
_MOST_PADDING = 0.005


def read_head_config(files: ModelFiles) -> HeadConfig:
    family: type[HeadConfig] = Eagle3Config if files.head_kind is HeadKind.EAGLE3 else Gemma4AssistantConfig
    try:
        return msgspec.convert(family.normalize(files.config), family)
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError) as error:
        raise DraftmeshError(f"The fast path cannot run this head's configuration: {error}.") from None


def fit_head(head: HeadConfig, served: DecoderConfig) -> HeadConfig:
    """Returns the head with the served model's layers that it reads, or raises if the two do not fit."""
    fitted = _fit_eagle3(head, served) if isinstance(head, Eagle3Config) else _fit_assistant(head, served)
    if abs(head.vocab_size - served.vocab_size) > _MOST_PADDING * served.vocab_size:
        _refuse(f"it needs a vocabulary of {head.vocab_size}, and the model has {served.vocab_size}")
    return fitted


def _fit_eagle3(head: Eagle3Config, served: DecoderConfig) -> Eagle3Config:
    _require_equal("a hidden size", head.target_hidden_size, served.hidden_size)
    layers, count = head.layers_of(served), served.num_hidden_layers
    if missing := [layer for layer in layers if not 0 <= layer < count]:
        _refuse(f"it reads the input of layer {missing[-1]}, and the model has layers 0 to {count - 1}")
    return msgspec.structs.replace(head, target_layers=layers)


def _fit_assistant(head: Gemma4AssistantConfig, served: DecoderConfig) -> Gemma4AssistantConfig:
    if not isinstance(served, Gemma4Config):
        _refuse("it reads the KV cache of a Gemma 4")
    _require_equal("a hidden size", head.backbone_hidden_size, served.hidden_size)
    specs = map(served.mixer, range(served.num_hidden_layers))
    # The assistant reads the last layer of each kind that has keys of its own.
    last = {spec.window is None: (index, spec) for index, spec in enumerate(specs) if spec.reads_layer is None}
    for own in map(head.mixer, range(head.num_hidden_layers)):
        kind = "full" if own.window is None else "sliding"
        if (own.window is None) not in last:
            _refuse(f"it reads the keys of a {kind} layer, and the model has none")
        _, theirs = last[own.window is None]
        _require_equal(f"{kind} layers with a head size", own.head_dim, theirs.head_dim)
        _require_equal(f"{kind} layers with a KV head count", own.kv_heads, theirs.kv_heads)
    _require_equal("a sliding window", head.sliding_window, served.sliding_window)
    full, _ = last.get(True) or last[False]
    sliding, _ = last.get(False) or last[True]
    return msgspec.structs.replace(head, served_layers=(sliding, full))


def _require_equal(what: str, wanted: int, found: int) -> None:
    if wanted != found:
        _refuse(f"it needs {what} of {wanted}, and the model has {found}")


def _refuse(reason: str) -> NoReturn:
    raise DraftmeshError(f"The head was trained for another model: {reason}.")
