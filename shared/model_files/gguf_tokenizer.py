"""A `tokenizers.Tokenizer` that gives llama.cpp's ids for a GGUF's vocabulary."""

from functools import cached_property

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.gguf_encoder_tokenizer import encoder_frame, unigram, wordpiece
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_vocabulary import (
    ADDED_TYPES,
    REPEAT_SUFFIX,
    SPM_SPACE,
    GgufVocabulary,
    TokenType,
)
from draftmesh.shared.model_files.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_MAX_MERGED_CHARS = 256  # Finding a token's merges takes quadratic time. SentencePiece's own default limit is 16.


class GgufTokenizerBuilder:
    """Builds tokenizers for a GGUF.

    The vocabulary is checked at once, but the merge table, which all the tokenizers share, is built on first use.
    """

    def __init__(self, header: GgufHeader) -> None:
        self._header = header
        self.vocabulary = GgufVocabulary(header)
        self._pre_tokenizer = _find_pre_tokenizer(header) if self.vocabulary.is_byte_level else None

    def build(self) -> Tokenizer:
        header, vocabulary = self._header, self.vocabulary
        if vocabulary.is_wordpiece or vocabulary.is_unigram:
            tokenizer = (wordpiece if vocabulary.is_wordpiece else unigram)(header, vocabulary)
        else:
            tokenizer = self._bpe()
        tokenizer.add_tokens(self._added_tokens())
        is_framed = vocabulary.is_of_encoder
        tokenizer.post_processor = encoder_frame(header, vocabulary) if is_framed else self._bos_and_eos()
        return tokenizer

    def _bpe(self) -> Tokenizer:
        tokenizer = Tokenizer(self._model)
        unsuffixing = [decoders.Replace(Regex(REPEAT_SUFFIX), "")] if self.vocabulary.repeats else []
        if self._pre_tokenizer:
            splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._pre_tokenizer.patterns]
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
            # Qwen3's tokenizer.json composes accents, which older converters do not say. Its vectors depend on it.
            if self._flag("normalizer.nfc", default=bool(self._header.metadata.get("qwen3.pooling_type"))):
                tokenizer.normalizer = normalizers.NFC()
            from_bytes = decoders.ByteLevel()
            tokenizer.decoder = decoders.Sequence([*unsuffixing, from_bytes]) if unsuffixing else from_bytes
        else:
            normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPM_SPACE)]
            decoding = [*unsuffixing, decoders.Replace(SPM_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
            if self._flag("add_space_prefix", default=self.vocabulary.is_sentencepiece):
                # As in llama.cpp, this also puts a space after each added token, and before a text that has one.
                normalizing.insert(0, normalizers.Prepend(SPM_SPACE))
                decoding.append(decoders.Strip(" ", left=1))
            tokenizer.normalizer = normalizers.Sequence(normalizing)
            tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer

    def added_id(self, role: str) -> int | None:
        """Returns the id of the "bos" or "eos" token, if the file wants it added to every prompt."""
        default = role == "bos" and (self._pre_tokenizer is None or self._pre_tokenizer.add_bos)
        # Early Gemma 4 files wrongly say that the model needs no BOS token.
        is_needed = role == "bos" and not (self.vocabulary.is_sentencepiece or self.vocabulary.is_byte_level)
        if not (is_needed or self._flag(f"add_{role}_token", default=default)):
            return None
        if (token_id := self.vocabulary.special_id(role)) is None:
            raise DraftmeshError(f"{self._header.path} asks for a {role} token in prompts, but names none.")
        return token_id

    @cached_property
    def _model(self) -> BPE:
        vocabulary = self.vocabulary
        if self._pre_tokenizer:
            return BPE(vocabulary.ids, self._stated_merges(), ignore_merges=self._pre_tokenizer.ignore_merges)
        unknown = vocabulary.named_tokens().get("unk_token")
        merges = self._merges_by_score() if vocabulary.is_sentencepiece else self._stated_merges()
        return BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True)

    def _stated_merges(self) -> list[tuple[str, str]]:
        """Returns the file's merges, without duplicates and without those whose parts or result are not tokens.

        llama.cpp tolerates both.
        """
        vocabulary, ids, merges = self.vocabulary, self.vocabulary.ids, []
        # If a control token has taken the spelling of an ordinary one, plain text must not be merged into it.
        control = {i for i in vocabulary.repeats.values() if vocabulary.types[i] == TokenType.CONTROL}
        for merge in dict.fromkeys(self._header.require("tokenizer.ggml.merges", list[str])):
            left, _, right = merge.partition(" ")
            if left in ids and right in ids and left + right in ids and ids[left + right] not in control:
                merges.append((left, right))
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins any two neighbours that spell a token: the best score first, then the leftmost pair.

        BPE's ranks cannot tie. Runs of spaces share one score, and to rank their longer left parts first makes a run
        grow from the left. Other ties go by id, which is the order in which the tokens were learned.
        """
        tokens, ids = self.vocabulary.tokens, self.vocabulary.ids
        scores = self._header.require("tokenizer.ggml.scores", list[float])
        if len(scores) < len(tokens):
            raise DraftmeshError(f"{self._header.path} has {len(tokens)} tokens, but scores for only {len(scores)}.")
        ranked = []
        for i, (token, kind) in enumerate(zip(tokens, self.vocabulary.types, strict=True)):
            if kind == TokenType.NORMAL and len(token) <= _MAX_MERGED_CHARS:
                order = i if token.strip(SPM_SPACE) else len(tokens)
                for cut in range(1, len(token)):
                    if (left := token[:cut]) in ids and (right := token[cut:]) in ids:
                        ranked.append((-scores[i], order, -cut, left, right))
        return [merge[3:] for merge in sorted(ranked)]

    def _added_tokens(self) -> list[AddedToken]:
        # GGUF has no flag for a token that swallows the spaces after it. llama.cpp knows Phi-3's by the model's name.
        name = (self._header.get("general.name", str) or "").lower()
        is_phi3 = "phi-3" in name or "phi3" in name
        return [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in _PHI3_UNSTRIPPED,
            )
            for token, kind in zip(self.vocabulary.tokens, self.vocabulary.types, strict=True)
            if kind in ADDED_TYPES
        ]

    def _bos_and_eos(self) -> TemplateProcessing:
        template, special_tokens = ["$A"], []
        for role, place in (("bos", 0), ("eos", 2)):
            if (token_id := self.added_id(role)) is not None:
                template.insert(place, role)
                special_tokens.append({"id": role, "ids": [token_id], "tokens": [self.vocabulary.tokens[token_id]]})
        return TemplateProcessing(single=template, special_tokens=special_tokens)

    def _flag(self, name: str, *, default: bool) -> bool:
        stated = self._header.get(f"tokenizer.ggml.{name}", bool)
        return default if stated is None else stated


def _find_pre_tokenizer(header: GgufHeader) -> PreTokenizer:
    name = header.get("tokenizer.ggml.pre", str)
    if name in (None, "", "default"):
        raise DraftmeshError(
            f"{header.path} does not name its pre-tokenizer (tokenizer.ggml.pre is {name or 'missing'}), and a guess "
            "would give wrong tokens; convert the model again with a current llama.cpp."
        )
    if name not in PRE_TOKENIZERS:
        raise DraftmeshError(f"{header.path} uses the pre-tokenizer {name!r}, which is not supported.")
    if header.get("tokenizer.ggml.metaspace.prepend_scheme", str) not in (None, "never"):
        raise DraftmeshError(f"{header.path} uses a Metaspace prefix with byte-level BPE, which is not supported.")
    return PRE_TOKENIZERS[name]
