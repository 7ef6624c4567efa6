"""Telling a published draft head from a whole model, before any of its weights are read."""

import re
from enum import Enum
from typing import Any


class HeadKind(Enum):
    """Each value is how a message names the kind."""

    EAGLE3 = "an EAGLE-3 head"
    GEMMA4_ASSISTANT = "a Gemma 4 assistant"
    BLOCK = "a head that guesses a block of tokens in one pass, such as DFlash or DSpark"
    OTHER = "a draft head other than EAGLE-3 or Gemma 4's assistant"

    @property
    def is_supported(self) -> bool:
        return self in (HeadKind.EAGLE3, HeadKind.GEMMA4_ASSISTANT)


GGUF_HEAD_KINDS = {
    "eagle3": HeadKind.EAGLE3,
    "gemma4-assistant": HeadKind.GEMMA4_ASSISTANT,
    "dflash": HeadKind.BLOCK,  # llama.cpp stores DSpark under this architecture too.
}
"""The kinds by `general.architecture`."""

# These match the names under `architectures` and `speculators_model_type`. Some whole models are also called Eagle.
_BLOCK = re.compile(r"dflash|dspark|domino|^peagle", re.IGNORECASE)
_EAGLE3 = re.compile(r"eagle3|Eagle3(Speculator|DraftModel|[A-Z]\w*ForCausalLM)|\w+ForCausalLMEagle3")
_OLDER_EAGLE = re.compile(r"Eagle[A-Z]\w*ForCausalLM|\w+ForCausalLMEagle")


def head_kind_of(config: dict[str, Any]) -> HeadKind | None:
    """Returns the kind of head that config.json describes, or None for a whole model."""
    architectures = config.get("architectures")
    names = [str(name) for name in architectures] if isinstance(architectures, list) else []
    if speculator := config.get("speculators_model_type"):
        names.append(str(speculator))
    if any(map(_BLOCK.search, names)):
        return HeadKind.BLOCK
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return HeadKind.GEMMA4_ASSISTANT
    # The EAGLE authors' heads call themselves LlamaForCausalLM.
    if any(map(_EAGLE3.fullmatch, names)) or ("draft_vocab_size" in config and config.get("num_hidden_layers") == 1):
        return HeadKind.EAGLE3
    return HeadKind.OTHER if speculator or any(map(_OLDER_EAGLE.fullmatch, names)) else None
