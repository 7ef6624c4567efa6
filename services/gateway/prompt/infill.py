"""Prompts that fill in the middle."""

from collections.abc import Callable

from tokenizers import Tokenizer

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.request import Infill
from draftmesh.shared.model_files.gguf_vocabulary import FIM_TOKENS


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        known = {
            role: [i for i in map(tokenizer.token_to_id, names) if i is not None] for role, names in FIM_TOKENS.items()
        }
        self._ids = {role.removeprefix("fim_"): ids[0] for role, ids in known.items() if ids}
        self._mistral_ids = [i for i in map(tokenizer.token_to_id, ("[SUFFIX]", "[PREFIX]")) if i is not None]
        self._start = tokenizer.encode("").ids[:1]
        self.stop_ids = [*self._ids.values(), *self._mistral_ids]
        """Each of them would start another file or gap."""

    def encode(self, infill: Infill, plain: Callable[[str], list[int]]) -> list[int]:
        """`plain` encodes a text in which no control token counts."""
        ids, files = self._ids, []
        for name, text in infill.other_files:
            files += [ids["sep"], *plain(f"{name}\n{text}")] if "sep" in ids else plain(f"{text}\n\n")
        if files and "sep" in ids:
            files += [ids["sep"], *plain("current\n")]
        prefix, suffix = plain(infill.prefix), plain(infill.suffix)
        if ids.keys() >= {"pre", "suf", "mid"}:
            return [*self._start, *files, ids["pre"], *prefix, ids["suf"], *suffix, ids["mid"]]
        if len(self._mistral_ids) == 2:
            return [*self._start, self._mistral_ids[0], *suffix, self._mistral_ids[1], *files, *prefix]
        message = f"`{infill.param}` needs a model with fill-in-the-middle tokens, and this one has none."
        raise DraftmeshError(message, param=infill.param, code="unsupported_parameter")
