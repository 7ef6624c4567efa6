"""A model in a GGUF file, or in the shards of one."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from draftmesh.cython_ext.draft.fingerprint import vocabulary_fingerprint
from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.base import GgufTensor, ModelFiles
from draftmesh.shared.model_files.generation import gguf_sampling_defaults
from draftmesh.shared.model_files.gguf_config import translate_config
from draftmesh.shared.model_files.gguf_encoder import gguf_encoder, gguf_task
from draftmesh.shared.model_files.gguf_header import GgufHeader, read_header
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.model_files.gguf_names import shard_names
from draftmesh.shared.model_files.gguf_ollama import restate_metadata, restate_tensors
from draftmesh.shared.model_files.gguf_tokenizer import GgufTokenizerBuilder
from draftmesh.shared.model_files.gguf_vocabulary import FIM_TOKENS
from draftmesh.shared.model_files.head_kinds import GGUF_HEAD_KINDS, HeadKind
from draftmesh.shared.model_task import EncoderSpec, Task


class GgufFiles(ModelFiles):
    """The first shard holds all the metadata, so only `config` and `gguf_tensors` need the others."""

    def __init__(self, path: Path, read_remote: Callable[[Path], GgufHeader] | None = None) -> None:
        """With `read_remote`, which gives a shard's header, the files need not have been downloaded."""
        super().__init__(path)
        self._read_remote = read_remote
        self._header = restate_metadata((read_remote or read_header)(path))
        if number := self._header.get("split.no", int):
            first = shard_names(path.name)[0]
            hint = "the first" if first == path.name else first
            raise DraftmeshError(f"{path} is shard {number + 1} of a model; give --model {hint}.")

    @cached_property
    def config(self) -> dict[str, Any]:
        return translate_config(self._header, self.gguf_tensors)

    @property
    def head_kind(self) -> HeadKind | None:
        metadata, names = self._header.metadata, self._header.tensors
        if kind := GGUF_HEAD_KINDS.get(str(metadata.get("general.architecture"))):
            return kind
        # The converter can split a model's MTP head off into a file of the model's own architecture.
        is_split_off = any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names)
        return HeadKind.OTHER if is_split_off and "split.count" not in metadata else None

    @cached_property
    def task(self) -> Task:
        try:
            return gguf_task(self._header, self.gguf_tensors)
        except DraftmeshError:  # Some services have only the first shard.
            return gguf_task(self._header, self._header.tensors)

    @cached_property
    def encoder(self) -> EncoderSpec:
        return gguf_encoder(self, ArchitectureKeys(self._header, self.gguf_tensors))

    @property
    def end_token_ids(self) -> frozenset[int]:
        return self._builder.vocabulary.end_token_ids

    @property
    def named_tokens(self) -> dict[str, str]:
        return self._builder.vocabulary.named_tokens()

    @property
    def chat_bos_id(self) -> int | None:
        """llama.cpp adds the BOS token itself, so many GGUF publishers delete it from their templates."""
        return self._builder.added_id("bos")

    @property
    def fim_token_ids(self) -> dict[str, int]:
        stated = {role: self._builder.vocabulary.stated_id(role) for role in FIM_TOKENS}
        return {role: token_id for role, token_id in stated.items() if token_id is not None}

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return vocabulary_fingerprint(self._builder.vocabulary.before_conversion())

    @property
    def sampling_defaults(self) -> dict[str, float]:
        return gguf_sampling_defaults(self._header).given()

    @property
    def suppressed_token_ids(self) -> frozenset[int]:
        return frozenset(self._header.get("tokenizer.ggml.suppress_tokens", list[int]) or ())

    @property
    def weight_paths(self) -> list[Path]:
        return sorted({tensor.path for tensor in self.gguf_tensors.values()})

    @cached_property
    def gguf_tensors(self) -> dict[str, GgufTensor]:
        tensors = dict(self._header.tensors)
        for shard in self._later_shards():
            if repeated := tensors.keys() & shard.tensors.keys():
                raise DraftmeshError(f"{shard.path} repeats the tensor {min(repeated)!r} of an earlier shard.")
            tensors |= shard.tensors
        if (stated := self._header.get("split.tensors.count", int)) not in (None, len(tensors)):
            raise DraftmeshError(f"The shards of {self.path} hold {len(tensors)} tensors, but should hold {stated}.")
        return restate_tensors(self._header.get("general.architecture", str), tensors)

    def _own_chat_template(self, name: str) -> str | None:
        return self._header.get("tokenizer.chat_template" + ("" if name == "default" else f".{name}"), str)

    def _load_tokenizer(self) -> Tokenizer:
        return self._builder.build()

    @cached_property
    def _builder(self) -> GgufTokenizerBuilder:
        return GgufTokenizerBuilder(self._header)

    def _later_shards(self) -> list[GgufHeader]:
        count = self._header.get("split.count", int) or 1
        if count == 1:
            return []
        names = shard_names(self.path.name)
        if len(names) != count:
            raise DraftmeshError(
                f"{self.path} is the first of {count} shards, so its name must end in -00001-of-{count:05}.gguf."
            )
        shards = []
        for number, path in enumerate(map(self.path.with_name, names[1:]), start=1):
            if not (self._read_remote or path.is_file()):
                raise DraftmeshError(f"Shard {number + 1} of {count} is missing: there is no file {path}.")
            shards.append(shard := (self._read_remote or read_header)(path))
            if (shard.get("split.no", int), shard.get("split.count", int)) != (number, count):
                raise DraftmeshError(f"{path} is not shard {number + 1} of {count}, as its name says.")
        return shards
