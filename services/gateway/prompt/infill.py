"""Prompts that fill in the middle."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tokenizers import Tokenizer

from draftmesh.errors import DraftmeshError, context_overflow
from draftmesh.services.gateway.generation.request import Infill
from draftmesh.shared.model_files.gguf_vocabulary import FIM_TOKENS

PlainEncoder = Callable[[str], list[int]]
"""Encodes a text in which no control token counts."""

_MAX_CHARS_PER_TOKEN = 64  # Text beyond this many characters for each token of the context is not tokenized.


class InfillPrompt(NamedTuple):
    ids: list[int]
    truncated: bool


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer, declared_ids: Mapping[str, int]) -> None:
        """`declared_ids` come from the model's metadata, and win over the tokens' usual spellings."""
        spelled = {
            role: [i for i in map(tokenizer.token_to_id, names) if i is not None] for role, names in FIM_TOKENS.items()
        }
        self._ids = {role: ids[0] for role, ids in spelled.items() if ids} | dict(declared_ids)
        self._mistral_ids = [i for i in map(tokenizer.token_to_id, ("[SUFFIX]", "[PREFIX]")) if i is not None]
        self._start = tokenizer.encode("").ids[:1]
        self.stop_ids = [*self._ids.values(), *self._mistral_ids]
        """The tokens that end the answer, since each would start another file or gap."""

    def encode(self, infill: Infill, plain: PlainEncoder, max_model_len: int) -> InfillPrompt:
        """With `infill.answer_room`, leaves out what is farthest from the gap until the prompt and the room fit."""
        markup_tokens = len(self._assemble([], [], [], infill.param))
        max_chars = _MAX_CHARS_PER_TOKEN * max_model_len
        chars = len(infill.prefix) + len(infill.suffix)
        if infill.answer_room is None and chars > max_chars:
            raise context_overflow(max_model_len, f"the text around the gap has {chars} characters", infill.param)
        prefix, suffix = plain(infill.prefix[-max_chars:]), plain(infill.suffix[:max_chars])
        if infill.answer_room is None:
            return InfillPrompt(self._assemble([], prefix, suffix, infill.param), False)

        answer_room = min(infill.answer_room, max_model_len // 2) or max_model_len // 8
        room = max(0, max_model_len - max(1, answer_room) - markup_tokens)
        if len(prefix) + len(suffix) > room:
            # As in llama-server, the prefix gets three parts of the room and the suffix gets one.
            suffix = suffix[: max(room // 4, room - len(prefix))]
            prefix = _tail(prefix, room - len(suffix))
            return InfillPrompt(self._assemble([], prefix, suffix, infill.param), True)
        files, is_cut = self._other_files(infill, plain, room - len(prefix) - len(suffix))
        is_cut |= max(len(infill.prefix), len(infill.suffix)) > max_chars
        return InfillPrompt(self._assemble(files, prefix, suffix, infill.param), is_cut)

    def _other_files(self, infill: Infill, plain: PlainEncoder, room: int) -> tuple[list[int], bool]:
        """Returns the last files that fit in `room` tokens, and whether any text was left out.

        Files are dropped whole, so that the start of the prompt stays cached while the user types. Only a last file
        that does not fit by itself loses its beginning.
        """
        separator = [self._ids["fim_sep"]] if "fim_sep" in self._ids else []
        ending = [*separator, *plain("current\n")] if separator else []
        room -= len(ending)
        kept: list[int] = []
        is_cut = False
        for name, text in reversed(infill.other_files):
            whole = f"{name}\n{text}" if separator else f"{text}\n\n"
            max_chars = _MAX_CHARS_PER_TOKEN * max(1, room)
            ids = [*separator, *plain(whole[-max_chars:])]
            if is_cut := len(whole) > max_chars or len(kept) + len(ids) > room:
                kept = kept or _tail(ids, room)
                break
            kept = ids + kept
        return kept + ending if kept else [], is_cut

    def _assemble(self, files: list[int], prefix: list[int], suffix: list[int], param: str) -> list[int]:
        ids = self._ids
        if ids.keys() >= {"fim_pre", "fim_suf", "fim_mid"}:
            return [*self._start, *files, ids["fim_pre"], *prefix, ids["fim_suf"], *suffix, ids["fim_mid"]]
        if len(self._mistral_ids) == 2:
            return [*self._start, self._mistral_ids[0], *suffix, self._mistral_ids[1], *files, *prefix]
        message = f"`{param}` needs a model with fill-in-the-middle tokens, and this one has none."
        raise DraftmeshError(message, param=param, code="unsupported_parameter")


def _tail(ids: list[int], count: int) -> list[int]:
    return ids[-count:] if count > 0 else []
