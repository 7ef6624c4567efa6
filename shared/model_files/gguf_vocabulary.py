"""A GGUF's tokens and their roles, as llama.cpp interprets them."""

import re
from enum import IntEnum

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.families import GGUF_ARCHITECTURES
from draftmesh.shared.model_files.gguf_header import GgufHeader

SPM_SPACE = "\u2581"

REPEAT_SUFFIX = "\x00\ufdd0[0-9]+$"
"""A `Tokenizer` has one id for each spelling, so any further id gets a suffix of this pattern, which decoding drops."""

_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")
_SPM_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_WORDPIECE_TOKENS = {"unknown": "[UNK]", "cls": "[CLS]", "seperator": "[SEP]", "padding": "[PAD]", "mask": "[MASK]"}
_TEMPLATE_NAMES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
    "seperator": "sep_token",  # The GGUF format has this misspelling.
    "mask": "mask_token",
}
# Files often name only one of their end tokens, or type them as text, so llama.cpp also knows them by their spelling.
_END_TOKENS = [
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
]
# If a vocabulary has a key of this table, its value is no end token. In gpt-oss, for example, `<|end|>` ends only a
# message within the turn.
_NOT_END_TOKENS = {"<|return|>": "<|end|>", "<|tool_response>": "</s>"}
# These spellings also occur in ordinary text. In the vocabularies of Gemma and Qwen, `</s>` is the HTML tag.
_AMBIGUOUS = {"</s>", "<eos>", "[EOS]", "<EOT>", "[EOT]", "<PRE>", "<SUF>", "<MID>", "<PAD>", "[PAD]", "<REPO>"}
# The tokens for filling in the middle, by role. Their spelling counts only if the file gives no id for the role.
FIM_TOKENS = {
    "fim_pre": ["<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "\u2581<PRE>"],
    "fim_suf": ["<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "\u2581<SUF>"],
    "fim_mid": ["<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "\u2581<MID>"],
    "fim_pad": ["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
    "fim_rep": ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
    "fim_sep": ["<|file_sep|>"],
}
_OLDER_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


class GgufVocabulary:
    def __init__(self, header: GgufHeader) -> None:
        model = header.require("tokenizer.ggml.model", str)
        architecture = GGUF_ARCHITECTURES.get(str(header.metadata.get("general.architecture")))
        self.is_of_encoder = bool(architecture and architecture.is_encoder)
        if model not in ("llama", "gpt2", "gemma4") and not (self.is_of_encoder and model in ("bert", "t5")):
            raise DraftmeshError(
                f"{header.path} has a tokenizer of the kind {model!r}, and only 'llama' (SentencePiece), 'gemma4' and "
                "'gpt2' (byte-level BPE) are supported, and in an encoder 'bert' (WordPiece) and 't5' (Unigram)."
            )
        self._header = header
        self.is_sentencepiece = model == "llama"
        self.is_byte_level = model == "gpt2"
        self.is_wordpiece, self.is_unigram = model == "bert", model == "t5"
        tokens = header.require("tokenizer.ggml.tokens", list[str])
        self.types = header.get("tokenizer.ggml.token_type", list[int]) or [TokenType.NORMAL] * len(tokens)
        if len(self.types) < len(tokens):
            raise DraftmeshError(f"{header.path} has {len(tokens)} tokens, but types for only {len(self.types)}.")
        if self.is_wordpiece:
            tokens = self._wordpieces(tokens)
        elif self.is_unigram:
            self._restore_mask(tokens)
        # The converter pads the tokens to the embedding's rows. A tokenizer.json has no such tokens.
        while tokens and self._is_padding(tokens[-1], len(tokens) - 1):
            tokens.pop()
        if not tokens:
            raise DraftmeshError(f"{header.path} has an empty vocabulary.")
        del self.types[len(tokens) :]
        self.tokens = [token or f"[EMPTY_{i}]" for i, token in enumerate(tokens)]
        self.ids = {token: i for i, token in enumerate(self.tokens)}
        self.repeats = self._separate_repeats() if len(self.ids) < len(tokens) else {}
        """Maps each id that repeats another's spelling to the id that text with this spelling is encoded as."""

        others = {self.ids.get(other) for sign, other in _NOT_END_TOKENS.items() if sign in self.ids}
        end_ids = {self.ids[token] for token in _END_TOKENS if self._is_marker(token)} - others
        self._guessed_ids = {
            role: self.ids[token]
            for role, spellings in FIM_TOKENS.items()
            for token in spellings
            if self._is_marker(token) and self.stated_id(role) is None
        }
        for i in (*end_ids, *self._guessed_ids.values()):
            self.types[i] = TokenType.CONTROL
        end_ids |= {i for i in map(self.special_id, _END_ROLES) if i is not None and i not in others}
        listed = header.get("tokenizer.ggml.eos_token_ids", list[int]) or []  # Ollama's converter writes this.
        end_ids |= {i for i in listed if 0 <= i < len(tokens) and i not in others}
        end_ids |= {i for i, kept in self.repeats.items() if kept in end_ids and self.types[i] == TokenType.CONTROL}
        self.end_token_ids = frozenset(end_ids)

    def special_id(self, role: str) -> int | None:
        """Returns the token for a `role` such as "bos".

        If the file names none, llama.cpp's default or guess applies.
        """
        return self._first_valid(self._unguessed_id(role), self._guessed_ids.get(role))

    def stated_id(self, role: str) -> int | None:
        """Returns the token that the metadata names for `role`.

        As in llama.cpp, the older key wins if a file has both.
        """
        names = _OLDER_ROLE_NAMES.get(role, role), role
        return self._first_valid(*(self._header.get(f"tokenizer.ggml.{name}_token_id", int) for name in names))

    def named_tokens(self) -> dict[str, str]:
        ids = {name: self.special_id(role) for role, name in _TEMPLATE_NAMES.items()}
        return {name: self.tokens[self.repeats.get(i, i)] for name, i in ids.items() if i is not None}

    def before_conversion(self) -> dict[str, int]:
        """The vocabulary of the tokenizer.json that the file was converted from.

        The converter fills unused ids with padding, and spells SentencePiece's space as a real one in added tokens.
        """
        vocabulary = dict(self.ids)
        for i, kind in enumerate(self.types):
            if kind == TokenType.NORMAL:
                continue
            token = self.tokens[i]
            if self._is_padding(token, i):
                del vocabulary[token]
            elif self.is_sentencepiece and kind == TokenType.USER_DEFINED:
                original = token.replace(" ", SPM_SPACE)
                if original not in vocabulary:
                    vocabulary[original] = vocabulary.pop(token)
        return vocabulary

    def _wordpieces(self, tokens: list[str]) -> list[str]:
        """Undoes the converter's spelling, which marks the starts of words where WordPiece marks the other pieces."""
        if sum(token.startswith(2 * SPM_SPACE) for token in tokens) > len(tokens) // 10:
            raise DraftmeshError(
                f"{self._header.path} has a SentencePiece vocabulary that its converter took for WordPiece, so its "
                "tokens would be wrong; use the model's safetensors."
            )

        def spelling(token: str, kind: int) -> str:
            if token.startswith(SPM_SPACE) and token != SPM_SPACE:
                return token[1:]
            # Older converters, and Ollama's, leave any token in brackets as it is.
            is_whole = kind in ADDED_TYPES or (token.startswith("[") and token.endswith("]"))
            return token if is_whole else f"##{token}"

        spellings = list(map(spelling, tokens, self.types))
        for i, token in enumerate(spellings):
            if token in _WORDPIECE_TOKENS.values():
                self.types[i] = TokenType.CONTROL
        return spellings

    def _restore_mask(self, tokens: list[str]) -> None:
        """XLM-R's SentencePiece model lacks the mask token, so the converter leaves padding in its place."""
        i = self._header.get("tokenizer.ggml.mask_token_id", int)
        if i is not None and 0 <= i < len(tokens) and self._is_padding(tokens[i], i):
            tokens[i], self.types[i] = "<mask>", TokenType.CONTROL

    def _is_marker(self, token: str) -> bool:
        """Whether this spelling is a control token here. If it is ambiguous, the file must say so in some way."""
        if token not in self.ids or token not in _AMBIGUOUS:
            return token in self.ids
        return (
            self.types[self.ids[token]] == TokenType.CONTROL
            or self.ids[token] in map(self._unguessed_id, ("eos", "eot", "eom"))
            or token in (self._header.get("tokenizer.chat_template", str) or "")
        )

    def _separate_repeats(self) -> dict[int, int]:
        """Gives each repeated spelling to one id, and returns the other ids.

        A named token wins, then an added one, and then the last, as in llama.cpp.
        """
        named = set(map(self.stated_id, (*_TEMPLATE_NAMES, *_END_ROLES, *FIM_TOKENS)))

        def precedence(i: int) -> tuple[bool, bool, bool]:
            return i in named, self.types[i] in ADDED_TYPES, self.types[i] != TokenType.UNUSED

        self.ids = {self.tokens[i]: i for i in sorted(range(len(self.tokens)), key=precedence)}
        repeats = {i: self.ids[token] for i, token in enumerate(self.tokens) if self.ids[token] != i}
        for i in repeats:
            self.tokens[i] += f"\x00\ufdd0{i}"
            self.ids[self.tokens[i]] = i
        return repeats

    def _first_valid(self, *candidates: int | None) -> int | None:
        """Like llama.cpp, this ignores an id that is outside the vocabulary."""
        return next((i for i in candidates if i is not None and 0 <= i < len(self.tokens)), None)

    def _unguessed_id(self, role: str) -> int | None:
        if self.is_wordpiece and role in _WORDPIECE_TOKENS:
            return self._first_valid(self.stated_id(role), self.ids.get(_WORDPIECE_TOKENS[role]))
        return self._first_valid(self.stated_id(role), _SPM_DEFAULT_IDS.get(role) if self.is_sentencepiece else None)

    def _is_padding(self, token: str, token_id: int) -> bool:
        return self.types[token_id] not in (TokenType.NORMAL, TokenType.CONTROL) and bool(_PADDING.fullmatch(token))
