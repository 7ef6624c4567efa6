"""What every service needs to know of a model, whatever its file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from draftmesh.shared.model_files.head_kinds import HeadKind
from draftmesh.shared.model_files.preset import Preset
from draftmesh.shared.model_task import EncoderSpec, Task


@dataclass(frozen=True, kw_only=True)
class GgufTensor:
    path: Path
    """The shard that holds the tensor."""
    offset: int
    """The tensor's offset in bytes from the start of that shard."""
    size_bytes: int
    type: str
    """The name that ggml has for the tensor's type, such as "Q4_K" or "F16"."""
    shape: tuple[int, ...]
    """The shape in elements and in numpy's order, so the last axis is a row."""


class ModelFiles(ABC):
    """A model's files. Each part is read when it is first asked for, so a service fails only on what it needs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The folder, or the GGUF file (of shards, the first). `open_model` reopens it."""
        self.given_chat_template: str | None = None
        """The source of --chat-template, which replaces all of the model's own templates."""

    @property
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The architecture, in the terms of config.json."""

    @property
    @abstractmethod
    def head_kind(self) -> HeadKind | None:
        """The kind of draft head that the files hold, or None if they hold none. This never raises."""

    @property
    @abstractmethod
    def task(self) -> Task:
        """What the model is for. This reads neither weights nor a tokenizer, and never raises."""

    @property
    @abstractmethod
    def encoder(self) -> EncoderSpec:
        """How a model whose task is not "generate" makes its results. It refuses what is not implemented."""

    @property
    @abstractmethod
    def end_token_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""

    @property
    @abstractmethod
    def named_tokens(self) -> dict[str, str]:
        """The special tokens under the names that chat templates use, such as "bos_token"."""

    @property
    @abstractmethod
    def tokenizer_fingerprint(self) -> str:
        """A hash of the vocabulary, which ties corpora to it.

        A GGUF has the fingerprint of the tokenizer.json that it was converted from.
        """

    @property
    def response_template(self) -> object:
        """How to parse the model's answers, in transformers' declarative format, if its files say so."""
        return None

    @property
    def chat_bos_id(self) -> int | None:
        """The token that must start a chat even if the template leaves it out."""
        return None

    @property
    def fim_token_ids(self) -> dict[str, int]:
        """The tokens for filling in the middle that the model's metadata names, by their roles in `FIM_TOKENS`."""
        return {}

    @property
    @abstractmethod
    def sampling_defaults(self) -> dict[str, float]:
        """The samplers' settings that the model's makers recommend, under the API's names."""

    @property
    @abstractmethod
    def suppressed_token_ids(self) -> frozenset[int]:
        """The tokens that the model's makers say must never be generated. They may lie outside the vocabulary."""

    @property
    @abstractmethod
    def weight_paths(self) -> list[Path]:
        """The files that hold the model's tensors."""

    @property
    def gguf_tensors(self) -> dict[str, GgufTensor] | None:
        """The tensors of all shards by their GGUF names; None for a folder of safetensors."""
        return None

    @property
    def preset(self) -> Preset:
        return Preset()

    def chat_template(self, name: str = "default") -> str | None:
        """The Jinja source of a chat template, if the model has one of this name."""
        if self.given_chat_template is None:
            return self._own_chat_template(name)
        return self.given_chat_template if name == "default" else None

    def check_plain_chat(self, prompt: str) -> None:  # noqa: B027
        """Refuses a template that says what the model's packaging would not.

        `prompt` is what the template makes of a chat whose messages have no words.
        """

    @abstractmethod
    def _own_chat_template(self, name: str) -> str | None: ...

    def tokenizer(self, *, control_tokens: bool) -> Tokenizer:
        """Returns a new tokenizer. Without `control_tokens`, it encodes a string such as `<|im_start|>` as plain text.

        That switch is state shared between threads, so take one instance for each setting and never toggle it.
        """
        tokenizer = self._load_tokenizer()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = not control_tokens
        return tokenizer

    @abstractmethod
    def _load_tokenizer(self) -> Tokenizer: ...


Check = Callable[[ModelFiles], None]
"""A function that raises `DraftmeshError` to refuse a model. It is called before the weights are downloaded."""
