"""What a model's makers say about decoding, in generation_config.json or in a GGUF's general.sampling keys.

Every key is honoured, refused, or listed here with the reason why it cannot change an answer.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.gguf_header import GgufHeader

Shape = TypeVar("Shape")


class SamplingDefaults(msgspec.Struct):
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None

    def given(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in SamplingDefaults.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class GenerationConfig(SamplingDefaults):
    """The keys of generation_config.json that are honoured."""

    do_sample: bool | None = None
    eos_token_id: int | list[int] | None = None
    stop_strings: str | list[str] | None = None
    """Each stop string must be one of the tokenizer's added tokens, which then ends the answer."""
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None
    """Each bad word must be a single token, which is then suppressed."""

    def given(self) -> dict[str, float]:
        return super().given() | ({"temperature": 0.0} if self.do_sample is False else {})

    @property
    def stop_tokens(self) -> list[str]:
        return [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings or []

    @property
    def suppressed_token_ids(self) -> frozenset[int]:
        """As in transformers, an end token is never a bad word."""
        ends = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        bad_words = {token for word in self.bad_words_ids or () for token in word if token not in ends}
        return frozenset(self.suppress_tokens or ()) | bad_words


REFUSED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": ([],),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "min_length": (0, 1),  # This length counts the prompt, which has at least one token.
    "min_new_tokens": (0,),
    "exponential_decay_length_penalty": (),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "sequence_bias": ([], {}),
    "begin_suppress_tokens": ([],),
    "forced_bos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
"""Keys that choose tokens in a way that we lack, each with the values besides null that turn it off."""

HARMLESS = frozenset(
    {
        # These say where a call is cut off. The API leaves that to the request, and reports it as `length`.
        *("max_length", "max_new_tokens", "max_time", "forced_eos_token_id"),
        # These say what a call returns, which the request's `n` and `logprobs` decide.
        *("num_return_sequences", "return_dict_in_generate"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        # These apply only to beam search, which `num_beams` would have to turn on.
        *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
        # Sampling normalises anyway, and logits that are not finite fail the request.
        *("renormalize_logits", "remove_invalid_values"),
        # These fill an empty prompt, pad a batch or start an encoder-decoder's output. We do none of those.
        *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
        # These tune transformers' own cache and compiler.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        # These tune transformers' own speculation. Ours gives the output of plain decoding.
        *("use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
        *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        # These record how the file was made.
        *("_from_model_config", "transformers_version"),
    }
)
"""Keys that cannot change an answer.

A test checks that transformers has no keys besides these, `REFUSED` and those of `GenerationConfig`. transformers
ignores any other key, and so do we.
"""

_GGUF_PREFIX = "general.sampling."
GGUF_HONOURED = {name: name for name in ("top_k", "top_p", "min_p")} | {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
}
GGUF_REFUSED: dict[str, tuple[object, ...]] = {
    # This is llama.cpp's default order.
    "sequence": ("penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature",),
    "xtc_probability": (0,),
    "mirostat": (0,),
    "penalty_last_n": (-1,),  # Our penalty looks at the whole context.
}
GGUF_HARMLESS = frozenset({"xtc_threshold", "mirostat_tau", "mirostat_eta"})
"""These apply only to samplers that a refused key would have to turn on."""


def parse_generation_config(fields: Mapping[str, Any], path: Path) -> GenerationConfig:
    for key, neutral in REFUSED.items():
        if fields.get(key) not in (None, *neutral):
            refuse_key(path, key)
    config = _converted(fields, GenerationConfig, f"Cannot read {path}")
    if any(len(word) > 1 for word in config.bad_words_ids or ()):
        refuse_key(path, "bad_words_ids")
    return config


def gguf_sampling_defaults(header: GgufHeader) -> SamplingDefaults:
    fields = {
        key.removeprefix(_GGUF_PREFIX): value for key, value in header.metadata.items() if key.startswith(_GGUF_PREFIX)
    }
    if fields.get("penalty_last_n") == 0:  # In llama.cpp, this turns the penalty off.
        fields.pop("penalty_repeat", None)
    if fields.get("penalty_repeat", 1) == 1:
        fields.pop("penalty_last_n", None)
    for name in sorted(fields.keys() - GGUF_HONOURED.keys() - GGUF_HARMLESS):
        if fields[name] not in GGUF_REFUSED.get(name, ()):
            refuse_key(header.path, _GGUF_PREFIX + name[:80])
    defaults = {ours: fields.get(name) for name, ours in GGUF_HONOURED.items()}
    return _converted(defaults, SamplingDefaults, f"{header.path} has an invalid default in general.sampling")


def refuse_key(path: Path, key: str) -> NoReturn:
    raise DraftmeshError(
        f"{path} sets {key} in a way that is not supported, and to ignore it would change the model's answers; "
        "to accept that, serve a copy of the model without this key."
    )


def _converted(fields: Mapping[str, Any], shape: type[Shape], problem: str) -> Shape:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise DraftmeshError(f"{problem}: {error}.") from None
