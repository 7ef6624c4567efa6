"""How a byte-level BPE vocabulary splits text into words, by the name in a GGUF's `tokenizer.ggml.pre`.

The patterns are llama.cpp's, where those differ from the model's tokenizer.json. To add a name, compare its ids with
llama.cpp's: see docs/internals/contributing.md.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: list[str]
    """The patterns apply in order, and each splits the pieces that the one before it left."""
    ignore_merges: bool = False
    """A word that is in the vocabulary is one token, even if no merges lead to it."""
    add_bos: bool = False
    """Whether a BOS token is added if the file does not say."""


_CONTRACTION = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# llama.cpp tells case only in ASCII, so any other letter passes for both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+|{_WORD_PREFIX}{_UPPER}+{_LOWER}*"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _gpt4_pattern(*, number: str, letter: str = r"\p{L}", symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return f"{_CONTRACTION}|{_WORD_PREFIX}{letter}+|{number}| ?{symbols}|{_SPACES}"


_NAMES_BY_KIND = [
    (
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2"),
        PreTokenizer([_gpt4_pattern(number=r"\p{N}{1,3}")], ignore_merges=True, add_bos=True),
    ),
    (("dbrx", "smaug-bpe"), PreTokenizer([_gpt4_pattern(number=r"\p{N}{1,3}")])),
    (("minicpm5",), PreTokenizer([r"\p{N}{1,3}", _gpt4_pattern(number=r"\p{N}+")], ignore_merges=True)),
    (("qwen2", "deepseek-r1-qwen", "kormo", "megrez"), PreTokenizer([_gpt4_pattern(number=r"\p{N}")])),
    (
        ("qwen35",),
        PreTokenizer([_gpt4_pattern(number=r"\p{N}", letter=r"[\p{L}\p{M}]", symbols=r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")]),
    ),
    (("seed-coder",), PreTokenizer([_gpt4_pattern(number=r"\p{N}", symbols=r"[^\s\p{L}\p{N}]+")])),
    (
        ("tekken", "pixtral"),
        PreTokenizer(
            [rf"{_CASED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"], ignore_merges=True, add_bos=True
        ),
    ),
    (
        ("gpt-4o",),
        PreTokenizer(
            [rf"(?:{_CASED_WORD})(?:{_CONTRACTION})?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]
        ),
    ),
    (("gpt-2", "phi-2", "a.x-4.0", "mellum", "trillion"), PreTokenizer([_GPT2])),
    (("smollm", "starcoder", "refact", "minerva-7b"), PreTokenizer([r"\p{N}", _GPT2])),
    (("deepseek-coder",), PreTokenizer([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}"])),
    (
        ("deepseek-llm",),
        PreTokenizer(
            [
                r"[\r\n]",
                rf"\s?[{_DEEPSEEK_LETTERS}]+",
                "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
                r"\s+\z",
                _DEEPSEEK_CJK,
                r"\p{N}+",
            ]
        ),
    ),
]
PRE_TOKENIZERS = {name: kind for names, kind in _NAMES_BY_KIND for name in names}
