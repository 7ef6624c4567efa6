"""A model in Hugging Face's layout: a folder with config.json, tokenizer.json and safetensors."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer, normalizers

from draftmesh.cython_ext.draft.fingerprint import tokenizer_fingerprint
from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.folder_encoder import folder_encoder, folder_task
from draftmesh.shared.model_files.generation import GenerationConfig, parse_generation_config, refuse_key
from draftmesh.shared.model_files.head_kinds import HeadKind, head_kind_of
from draftmesh.shared.model_files.json_files import read_json
from draftmesh.shared.model_task import EncoderSpec, Task

_WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")
_BERT_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_EndTokens | None" = None

    @property
    def ids(self) -> list[int]:
        own = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []
        return own + (self.text_config.ids if self.text_config else [])


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


def has_weights(file_names: list[str]) -> bool:
    """Whether these are the files of a whole model in this layout."""
    return "config.json" in file_names and any(_WEIGHTS.fullmatch(name) for name in file_names)


class FolderFiles(ModelFiles):
    _fingerprint = ""
    _named_end_token: int | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.path / "config.json", dict[str, Any])

    @property
    def head_kind(self) -> HeadKind | None:
        try:
            return head_kind_of(self.config)
        except DraftmeshError:  # Some services need only a tokenizer.
            return None

    @cached_property
    def task(self) -> Task:
        return folder_task(self)

    @cached_property
    def encoder(self) -> EncoderSpec:
        return folder_encoder(self, self._tokenizer_config.get("model_max_length"))

    @cached_property
    def end_token_ids(self) -> frozenset[int]:
        found: set[int] = set()
        for path in (self.path / "config.json", self.path / "generation_config.json"):
            if path.exists():
                found.update(read_json(path, _EndTokens).ids)
        if "eos_token" in self.named_tokens and self.tokenizer_fingerprint and self._named_end_token is not None:
            found.add(self._named_end_token)
        return frozenset(found | self._stop_string_ids())

    @property
    def sampling_defaults(self) -> dict[str, float]:
        return self._generation_config.given()

    @property
    def suppressed_token_ids(self) -> frozenset[int]:
        return self._generation_config.suppressed_token_ids

    @property
    def weight_paths(self) -> list[Path]:
        """The weight files that transformers would load."""
        whole, index = self.path / "model.safetensors", self.path / "model.safetensors.index.json"
        if whole.exists() or not index.exists():
            return [whole]
        return sorted({self.path / name for name in read_json(index, _WeightIndex).weight_map.values()})

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._tokenizer_config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @property
    def tokenizer_fingerprint(self) -> str:
        if not self._fingerprint:
            self._load_tokenizer()
        return self._fingerprint

    @property
    def response_template(self) -> object:
        return self._tokenizer_config.get("response_template")

    def _own_chat_template(self, name: str) -> str | None:
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        if (path := self.path / file).exists():
            try:
                return path.read_text(encoding="utf-8")
            except (OSError, ValueError) as error:
                raise DraftmeshError(f"Cannot read {path}: {error}.") from None
        source: str | list[dict[str, str]] | None = self._tokenizer_config.get("chat_template")
        # A multimodal model's processor keeps its template here.
        if source is None and (path := self.path / "chat_template.json").exists():
            source = read_json(path, dict[str, Any]).get("chat_template")
        if isinstance(source, list):
            return next((entry["template"] for entry in source if entry["name"] == name), None)
        return source if name == "default" else None

    def _load_tokenizer(self) -> Tokenizer:
        path = self.path / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The tokenizers library raises a plain Exception.
            raise DraftmeshError(f"Cannot read {path}: {error}.") from None
        if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
            # transformers lets tokenizer_config.json overrule tokenizer.json, and some models' two files disagree.
            for key, attribute in _BERT_SWITCHES.items():
                if isinstance(value := self._tokenizer_config.get(key), bool):
                    setattr(tokenizer.normalizer, attribute, value)
        # The fingerprint is computed now, so that no service loads the tokenizer again just for it.
        self._fingerprint = self._fingerprint or tokenizer_fingerprint(tokenizer)
        if name := self.named_tokens.get("eos_token"):
            self._named_end_token = tokenizer.token_to_id(name)
        return tokenizer

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        path = self.path / "generation_config.json"
        return parse_generation_config(read_json(path, dict[str, Any]) if path.exists() else {}, path)

    def _stop_string_ids(self) -> set[int]:
        if not (strings := self._generation_config.stop_tokens):
            return set()
        added = {token.content: i for i, token in self._load_tokenizer().get_added_tokens_decoder().items()}
        if not added.keys() >= set(strings):
            refuse_key(self.path / "generation_config.json", "stop_strings")
        return {added[string] for string in strings}

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for path in (self.path / "special_tokens_map.json", self.path / "tokenizer_config.json"):
            if path.exists():
                try:
                    config |= json.loads(path.read_bytes())  # transformers may write Infinity, which msgspec refuses.
                except (OSError, ValueError, TypeError) as error:
                    raise DraftmeshError(f"Cannot read {path}: {error}.") from None
        return config
