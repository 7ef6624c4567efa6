"""Undeclared request fields: aliases are translated, and those that would change the output are refused."""

import difflib
import re
from collections.abc import Collection

import msgspec
from msgspec import Raw

from draftmesh.errors import DraftmeshError

Fields = dict[str, Raw]
Refusals = dict[str, tuple[object, ...]]
"""Maps each refused field to what to use instead, followed by the values at which the field changes nothing."""

MAX_FIELDS = 256
# A long name counts as misspelt if it is this alike to one of ours, which allows two typos. Any name may have one.
_MISSPELLING_RATIO = 0.84
_SHORTEST_CHECKED, _LONG_NAME, _LONGEST_CHECKED = 4, 10, 32

_SDK_FIELDS = frozenset({"speed"})
"""The fields of OpenAI's and Anthropic's SDKs that look like a misspelling of one of ours. A test finds them all."""

_LIMIT, _SAMPLERS = "`max_tokens`", "`top_p`, `top_k`, `min_p` or `top_n_sigma`"
_PENALTIES = "`repetition_penalty` or `frequency_penalty`"
_UNSUPPORTED: Refusals = {
    # These are OpenAI's fields, on a route that lacks them.
    "top_logprobs": ("`logprobs`", 0),
    "echo": ("/v1/completions", False),
    "suffix": ("/v1/completions", ""),
    "response_format": ("", {"type": "text"}),
    "tools": ("/v1/chat/completions", []),
    "tool_choice": ("/v1/chat/completions", "auto", "none"),
    "functions": ("`tools`", []),
    "function_call": ("`tool_choice`", "auto", "none"),
    "audio": ("",),
    "modalities": ("", ["text"]),
    "max_output_tokens": (_LIMIT,),
    "web_search_options": ("`tools`",),
    "extra_body": ("its fields at the top level", {}),
    # These are vLLM's and SGLang's fields.
    "regex": ("`response_format`",),
    "structural_tag": ("`response_format`",),
    "ebnf": ("`response_format`",),
    "json_schema": ("`response_format`",),
    "structured_outputs": ("`response_format`", {}),
    "bad_words": ("`logit_bias`", []),
    "allowed_token_ids": ("`logit_bias`",),
    "use_beam_search": ("", False),
    "custom_logit_processor": ("`logits_processors`",),
    "prompt_logprobs": ("`echo` with `logprobs`",),
    "prompt_embeds": ("`prompt`",),
    "truncate_prompt_tokens": ("",),
    "skip_special_tokens": ("", True),
    "include_stop_str_in_output": ("", False),
    "add_generation_prompt": ("/v1/chat/completions", True),
    "continue_final_message": ("/v1/chat/completions", False),
    "add_special_tokens": ("", True),
    "no_stop_trim": ("", False),
    "stop_regex": ("`stop`", []),
    "lora_path": ("",),
    "chat_template": ("/v1/completions with your own prompt",),
    "chat_template_kwargs": ("/v1/chat/completions", {}),
    "documents": ("`chat_template_kwargs`", []),
    "sampling_params": ("its fields at the top level", {}),
    "sampling_seed": ("`seed`",),
    "enable_thinking": ("/v1/chat/completions", False),
    "thinking_token_budget": (_LIMIT,),
    # These are llama.cpp's and Ollama's fields.
    "n_predict": (_LIMIT, -1),
    "num_predict": (_LIMIT, -1),
    "t_max_predict_ms": (_LIMIT, 0, -1),
    "n_probs": ("`logprobs`", 0),
    "n_cmpl": ("`n`", 1),
    "think": ("/v1/chat/completions", False),
    "n_indent": ("`stop`", 0),
    "grammar": ("`response_format`", ""),
    "format": ("`response_format`", ""),
    "options": ("its fields at the top level", {}),
    "lora": ("", []),
    "samplers": ("", []),
    "repeat_last_n": ("-1, since `repetition_penalty` sees all tokens", -1),
    "dry_multiplier": (_PENALTIES, 0),
    "mirostat": (_SAMPLERS, 0),
    "mirostat_mode": (_SAMPLERS, 0),
    "typical_p": (_SAMPLERS, 1),
    "typ_p": (_SAMPLERS, 1),
    "tfs_z": (_SAMPLERS, 1),
    "top_a": (_SAMPLERS, 0),
    "min_keep": (_SAMPLERS, 0, 1),
    "xtc_probability": (_SAMPLERS, 0),
    "adaptive_target": (_SAMPLERS, -1),
    "dynatemp_range": ("`temperature`", 0),
    # These are the fields of transformers.
    "max_new_tokens": (_LIMIT,),
    "max_length": (_LIMIT,),
    "min_new_tokens": ("`min_tokens`", 0),
    "min_length": ("`min_tokens`", 0),
    "do_sample": ("`temperature` 0", True),
    "num_beams": ("", 1),
    "num_return_sequences": ("`n`", 1),
    "no_repeat_ngram_size": (_PENALTIES, 0),
    "penalty_alpha": (_PENALTIES, 0),
    "epsilon_cutoff": (_SAMPLERS, 0),
    "eta_cutoff": (_SAMPLERS, 0),
    "top_h": (_SAMPLERS,),
    "max_time": (_LIMIT,),
    "encoder_repetition_penalty": (_PENALTIES, 1),
    "exponential_decay_length_penalty": (_LIMIT,),
    "begin_suppress_tokens": ("`logit_bias`", []),
    "forced_bos_token_id": ("",),
    "forced_eos_token_id": ("",),
    "guidance_scale": ("", 1),
    "stop_strings": ("`stop`", []),
    "stop_sequences": ("`stop`", []),
    "eos_token_id": ("`stop_token_ids`", []),
    "bad_words_ids": ("`logit_bias`", []),
    "suppress_tokens": ("`logit_bias`", []),
    "sequence_bias": ("`logit_bias`", [], {}),
}
# Each alias maps to our name for the field, and to the value at which the field changes nothing.
_ALIASES = {
    "repeat_penalty": ("repetition_penalty", 1),
    "nsigma": ("top_n_sigma", 0),
    "n_cmpl": ("n", 1),
    "n": ("n_cmpl", 1),
}
_PENALTY_FIELDS = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


def completion_fields(limit: str, stop: str = "", schema: str = "") -> Refusals:
    """Returns the refusals of the completion routes' fields, for a dialect that has the given names for
    them, or lacks them.
    """
    return {
        "max_tokens": (limit,),
        "max_completion_tokens": (limit,),
        "min_tokens": ("", 0),
        "n": ("", 1),
        "best_of": ("", 1),
        "logprobs": ("/v1/chat/completions", False),
        "stop": (stop, []),
        "stop_token_ids": ("", []),
        "ignore_eos": ("", False),
        "response_format": (schema, {"type": "text"}),
    }


def translate(fields: Fields, declared: Collection[str], refused: Refusals) -> None:
    """Renames the aliases in `fields`, and raises if an undeclared field would change the output."""
    if len(fields) > MAX_FIELDS:
        raise DraftmeshError(f"The body has {len(fields)} fields; the limit is {MAX_FIELDS}.")
    for alias, (name, neutral) in _ALIASES.items():
        if alias in fields and name in declared:
            value = fields.pop(alias)
            if name not in fields or not _is_among(value, [neutral]):
                _put(fields, name, value, alias)
    if "response_format" in declared:
        _translate_schema(fields)
    if all(name not in fields or _is_among(fields[name], [off]) for name, off in _PENALTY_FIELDS.items()):
        fields.pop("repeat_last_n", None)  # This field only sets the window of the penalties.
    if _is_among(fields.get("temperature", Raw(b"1")), [0]):
        fields.pop("do_sample", None)
    if "echo" in declared and "max_tokens" not in fields:  # Not even -1 is neutral where the default limit is 16.
        for name in fields.keys() & {"n_predict", "num_predict"}:
            raise DraftmeshError(f"`{name}` is not supported; use {_LIMIT}.", param=name, code="unsupported_parameter")
    for name, value in fields.items():
        if name not in declared:
            _refuse_unless_harmless(name, value, declared, refused)


def _translate_schema(fields: Fields) -> None:
    alias, schema = "guided_json", fields.pop("guided_json", None)
    if schema is None and "structured_outputs" in fields:
        alias = "structured_outputs"
        parts = msgspec.json.decode(fields[alias], type=Fields | str)
        given = (
            {key: part for key, part in parts.items() if not _is_among(part, [None, False])}
            if isinstance(parts, dict)
            else {}
        )
        if given.keys() not in ({"json"}, {"json_object"}):
            return
        schema = given.get("json", Raw(b"null"))
        del fields[alias]
    if schema is None:
        return
    if bytes(schema).startswith(b'"'):  # vLLM also takes a schema as a string.
        schema = Raw(msgspec.json.decode(schema, type=str))
        msgspec.json.decode(schema, type=Raw)
    if _is_among(fields.get("response_format", Raw(b"0")), [{"type": "text"}]):
        del fields["response_format"]
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    _put(fields, "response_format", Raw(msgspec.json.encode(form)), alias)


def _put(fields: Fields, name: str, value: Raw, alias: str) -> None:
    if fields.setdefault(name, value) != value:
        raise DraftmeshError(f"`{alias}` stands for `{name}`, and the two differ; send one of them.", param=alias)


def _refuse_unless_harmless(name: str, value: Raw, declared: Collection[str], refused: Refusals) -> None:
    if entry := _refusal_of(name, refused):
        instead, *neutral = entry
        if not _is_among(value, neutral):
            instead = _advice_for_route(str(instead), declared, refused)
            advice = f"use {instead}" if instead else "leave it out"
            raise DraftmeshError(f"`{name}` is not supported; {advice}.", param=name, code="unsupported_parameter")
    elif name not in _SDK_FIELDS and (
        meant := next((own for own in declared if _is_typo(_letters(name[:_LONGEST_CHECKED]), _letters(own))), None)
    ):
        raise DraftmeshError(f"`{name:.40}` is not a field; use `{meant}`.", param=name, code="unsupported_parameter")


def _refusal_of(name: str, refused: Refusals) -> tuple[object, ...] | None:
    return (
        refused.get(name) or _UNSUPPORTED.get(name) or (("`response_format`",) if name.startswith("guided_") else None)
    )


def _advice_for_route(instead: str, declared: Collection[str], refused: Refusals) -> str:
    """If `instead` names a field that this route lacks as well, returns the advice for that field."""
    followed = set()
    while (field := re.match(r"`(\w+)", instead)) and field[1] not in declared:
        entry = None if field[1] in followed else _refusal_of(field[1], refused)
        followed.add(field[1])
        instead = str(entry[0]) if entry else ""
    return instead


def _is_typo(given: str, wanted: str) -> bool:
    """Whether `given` is `wanted` with one letter added, left out, changed, or swapped with the next."""
    if len(given) < _SHORTEST_CHECKED:
        return False
    if len(wanted) >= _LONG_NAME and difflib.get_close_matches(given, [wanted], 1, _MISSPELLING_RATIO):
        return True
    same = next(
        (i for i, (a, b) in enumerate(zip(given, wanted, strict=False)) if a != b), min(len(given), len(wanted))
    )
    a, b = given[same:], wanted[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a[1::-1] + a[2:] == b


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _is_among(raw: Raw, values: Collection[object]) -> bool:
    if len(raw) > 256:  # No neutral value is long, and untyped decoding can take a hundred times the input's size.
        return False
    value = msgspec.json.decode(raw)
    # Python takes 0 for False, but the types here are strict.
    return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in values)
