"""The tokenizers of encoders in a GGUF: BERT's WordPiece, and the Unigram model of XLM-RoBERTa.

They give the ids of the tokenizer.json that the file was converted from.
"""

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import Unigram, WordPiece
from tokenizers.processors import TemplateProcessing

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_vocabulary import GgufVocabulary, TokenType


def wordpiece(header: GgufHeader, vocabulary: GgufVocabulary) -> Tokenizer:
    tokenizer = Tokenizer(WordPiece(vocabulary.ids, unk_token=vocabulary.tokens[_id(header, vocabulary, "unknown")]))
    if (lowercase := header.get("tokenizer.ggml.normalizer.lowercase", bool)) is None:
        # Older converters do not say, but only a cased model has capitals in its words.
        lowercase = not {"A", "The"} & vocabulary.ids.keys()
    strip_accents = header.get("tokenizer.ggml.normalizer.strip_accents", bool)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram(header: GgufHeader, vocabulary: GgufVocabulary) -> Tokenizer:
    tokens, scores = vocabulary.tokens, header.require("tokenizer.ggml.scores", list[float])
    if len(scores) < len(tokens):
        raise DraftmeshError(f"{header.path} has {len(tokens)} tokens, but scores for only {len(scores)}.")
    # The lowest score sets the cost of an unknown character, so the converter's filler must not count.
    scored = zip(tokens, scores, vocabulary.types, strict=False)
    pieces = [(token, score if kind == TokenType.NORMAL else 0.0) for token, score, kind in scored]
    tokenizer = Tokenizer(Unigram(pieces, _id(header, vocabulary, "unknown"), byte_fallback=False))
    if charsmap := header.get("tokenizer.ggml.precompiled_charsmap", list[int]):
        try:
            tokenizer.normalizer = normalizers.Precompiled(bytes(byte & 0xFF for byte in charsmap))
        except Exception as error:  # The tokenizers library raises a plain Exception.
            raise DraftmeshError(f"{header.path} has a damaged precompiled_charsmap: {error}.") from None
    # The converter's keys for spaces come from unrelated settings if it has no SentencePiece model to read.
    # transformers splits the texts of all these models in this one way.
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def encoder_frame(header: GgufHeader, vocabulary: GgufVocabulary) -> TemplateProcessing:
    """BERT has one separator in a pair, and a second token type. RoBERTa has two separators, and one type."""
    ids = {
        "first": _id(header, vocabulary, "cls", "bos"),
        "last": _id(header, vocabulary, "seperator", "eos"),
    }
    return TemplateProcessing(
        single="first $A last",
        pair="first $A last $B:1 last:1" if vocabulary.is_wordpiece else "first $A last last $B:0 last",
        special_tokens=[{"id": name, "ids": [i], "tokens": [vocabulary.tokens[i]]} for name, i in ids.items()],
    )


def _id(header: GgufHeader, vocabulary: GgufVocabulary, *roles: str) -> int:
    for role in roles:
        if (token_id := vocabulary.special_id(role)) is not None:
            return token_id
    raise DraftmeshError(f"{header.path} names no {roles[-1]} token (tokenizer.ggml.{roles[-1]}_token_id).")
