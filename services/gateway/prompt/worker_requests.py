"""The requests that a `Generation` makes of the workers, checked against their limits."""

import asyncio
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError, context_overflow
from draftmesh.services.gateway.formats.tools import ToolUse
from draftmesh.services.gateway.generation.request import Generation
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.gateway.prompt.grammar import Answer, Reasoning, grammar_for
from draftmesh.shared.wire import GenerateRequest, Sampling

MAX_ECHOED_LOGPROBS = 1 << 20
MAX_OUTPUT_LOGPROBS = 1 << 19
"""The most output logprobs of one request. Each takes about 270 bytes until the answer is sent."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    param: str
    """The request field that the prompt came from."""
    continued: Sequence[int] = ()
    """Tokens whose text the answer continues, which decides whether it may start with a space."""
    echo: str = ""
    """Text to put before the answer."""
    echo_offsets: Sequence[int] = ()
    """Where each token starts in `echo`, if its logprobs are wanted."""
    tools: ToolUse | None = None
    reasoning: Reasoning = "closed"
    quoted_ids: Sequence[int] = ()
    stop_token_ids: Sequence[int] = ()
    truncated: bool = False
    """Whether text was left out to make the prompt fit."""


@dataclass(frozen=True)
class Limits:
    """The limits that every ready backend can meet."""

    max_model_len: int
    vocab_size: int
    max_choices: float


def require_in_vocabulary(ids: Iterable[int], vocab_size: int, param: str) -> None:
    if (largest := max(ids, default=0)) >= vocab_size:
        message = f"The token id {largest} in `{param}` is outside the vocabulary of {vocab_size}."
        raise DraftmeshError(message, param=param)


async def worker_requests(
    generation: Generation,
    prompts: Sequence[Prompt],
    encoder: PromptEncoder,
    defaults: Mapping[str, float],
    limits: Limits,
    scope: str,
) -> list[GenerateRequest]:
    """Returns a request for each prompt's first choice. `defaults` are the model's own sampling settings."""
    require_in_vocabulary(generation.stop_token_ids, limits.vocab_size, "stop_token_ids")
    echoed = generation.n * sum(len(prompt.echo_offsets) for prompt in prompts) * (1 + (generation.logprobs or 0))
    if echoed > MAX_ECHOED_LOGPROBS:
        message = f"`echo` would report {echoed} logprobs of prompt tokens; the limit is {MAX_ECHOED_LOGPROBS}."
        raise DraftmeshError(message, param="echo")
    if (choices := generation.n * len(prompts)) > (room := limits.max_choices):
        message = f"The request has {choices} choices, but --max-running and --max-waiting leave room for {room}."
        raise DraftmeshError(message, param="n")
    sampling = _sampling({**defaults, **generation.sampling}, limits.vocab_size)
    first, grammar = prompts[0], None
    if first.tools or generation.json_schema is not None:
        answer = Answer(encoder.format, encoder.markup, encoder.end_token_ids, first.reasoning, encoder.plain_tags)
        grammar = await asyncio.to_thread(grammar_for, generation.json_schema, first.tools, answer)
    if grammar and grammar.optional and (generation.ignore_eos or first.continued):
        grammar = None
    if grammar and generation.ignore_eos:
        message = f"`ignore_eos` cannot go with `{grammar.param}`, which allows nothing after the answer's end."
        raise DraftmeshError(message, param="ignore_eos")
    prediction_ids = (
        await encoder.prediction(generation.prediction, limits.max_model_len) if generation.prediction else []
    )
    group = secrets.token_hex(8)
    return [
        GenerateRequest(
            prompt_ids=prompt.ids,
            max_tokens=_max_tokens(generation, prompt, limits.max_model_len, choices),
            min_tokens=generation.min_tokens,
            stop_token_ids=[*generation.stop_token_ids, *prompt.stop_token_ids],
            logprobs=generation.logprobs,
            prompt_logprobs=bool(prompt.echo_offsets),
            grammar=grammar,
            seed=secrets.randbits(63) if generation.seed is None else generation.seed,
            sampling=sampling,
            ignore_eos=generation.ignore_eos,
            speculation=generation.speculation,
            prediction_ids=prediction_ids,
            quoted_ids=list(prompt.quoted_ids),
            tenant=generation.tenant,
            priority=generation.priority,
            group=group,
            corpora=generation.corpora,
            scope=scope,
            may_learn=not generation.cache_salt,
            known_sources=len(SOURCES),
        )
        for prompt in prompts
    ]


def _sampling(fields: dict[str, Any], vocab_size: int) -> Sampling:
    require_in_vocabulary(fields.get("logit_bias", ()), vocab_size, "logit_bias")
    if fields.get("top_k", 0) > vocab_size:
        fields["top_k"] = 0
    if fields.get("top_p") == 0:
        fields |= {"temperature": 0.0, "top_p": 1.0}
    return Sampling(**fields)


def _max_tokens(generation: Generation, prompt: Prompt, max_model_len: int, choices: int) -> int:
    if not prompt.ids:
        raise DraftmeshError("The prompt has no tokens.", param=prompt.param)
    max_tokens, rest = generation.max_tokens, max(1, max_model_len - len(prompt.ids))
    if max_tokens is None or generation.limit_is_ceiling:
        max_tokens = rest if max_tokens is None else min(max_tokens, rest)
    if len(prompt.ids) + max_tokens > max_model_len:
        excess = f"the prompt's {len(prompt.ids)} tokens and {max_tokens} of output make {len(prompt.ids) + max_tokens}"
        raise context_overflow(max_model_len, excess, prompt.param)
    if generation.logprobs is not None and max_tokens > (
        most := MAX_OUTPUT_LOGPROBS // (choices * (1 + generation.logprobs))
    ):
        if generation.max_tokens is not None:
            message = f"The answer could have more than {MAX_OUTPUT_LOGPROBS} logprobs; ask for at most {most} tokens."
            raise DraftmeshError(message, param="max_tokens")
        max_tokens = most
    if generation.min_tokens > max_tokens:
        message = f"`min_tokens` is {generation.min_tokens}, but the output may have at most {max_tokens} tokens."
        raise DraftmeshError(message, param="min_tokens")
    return max_tokens
