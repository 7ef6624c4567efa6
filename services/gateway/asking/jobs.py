"""What a request asks of the workers, checked against what they can hold."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from draftmesh.services.gateway.asking.constraints import grammar_for
from draftmesh.services.gateway.asking.schema import BaseRequest, ChatRequest
from draftmesh.services.gateway.asking.tools import ToolUse
from draftmesh.services.gateway.state import ENCODER, POOL, SAMPLING_DEFAULTS, tenant_of
from draftmesh.shared.errors import DraftmeshError, context_overflow
from draftmesh.shared.store import OPERATOR
from draftmesh.shared.wire import GenerateRequest, ProcessorCall, Sampling

MAX_ECHOED_LOGPROBS = 1 << 20
MAX_OUTPUT_LOGPROBS = 1 << 19
"""Of one request. Each takes about 270 bytes until the answer is sent."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    param: str
    """The request field that it came from."""
    continued: Sequence[int] = ()
    """Tokens whose text the answer continues, which decides whether it may start with a space."""
    echo: str = ""
    """Text to put before the answer."""
    echo_offsets: Sequence[int] = ()
    """Where each token starts in `echo`, if its logprobs are wanted."""
    tools: ToolUse | None = None


def scope_of(tenant: str, cache_salt: str | None) -> str:
    """No salt leads into another tenant's scope."""
    if tenant == OPERATOR and cache_salt is None:
        return ""
    return hashlib.sha256(msgspec.json.encode([tenant, cache_salt])).hexdigest()


def require_in_vocabulary(ids: Iterable[int], vocab_size: int, param: str) -> None:
    if (largest := max(ids, default=0)) >= vocab_size:
        message = f"The token id {largest} in `{param}` is outside the vocabulary of {vocab_size}."
        raise DraftmeshError(message, param=param)


async def jobs_for(request: web.Request, body: BaseRequest, prompts: Sequence[Prompt]) -> list[GenerateRequest]:
    """The worker request for each prompt's first sample."""
    pool, encoder, tenant = request.app[POOL], request.app[ENCODER], tenant_of(request)
    max_model_len, vocab_size = pool.max_model_len(), pool.vocab_size()
    require_in_vocabulary(body.stop_token_ids, vocab_size, "stop_token_ids")
    echoed = body.n * sum(len(prompt.echo_offsets) for prompt in prompts) * (1 + (body.top_count or 0))
    if echoed > MAX_ECHOED_LOGPROBS:
        message = f"`echo` would report {echoed} logprobs of prompt tokens; the limit is {MAX_ECHOED_LOGPROBS}."
        raise DraftmeshError(message, param="echo")
    if (choices := body.n * len(prompts)) > (room := pool.max_choices()):
        message = f"The request has {choices} choices, but --max-running and --max-waiting leave room for {room}."
        raise DraftmeshError(message, param="n")
    sampling = _sampling(body, request.app[SAMPLING_DEFAULTS], vocab_size)
    group = secrets.token_hex(8)
    grammar = grammar_for(body.response_format, prompts[0].tools, encoder.markup)
    if grammar and body.ignore_eos:
        message = f"`ignore_eos` cannot go with `{grammar.param}`, which allows nothing after the answer's end."
        raise DraftmeshError(message, param="ignore_eos")
    prediction_ids = await encoder.prediction(body.prediction.text, max_model_len) if body.prediction else []
    return [
        GenerateRequest(
            prompt_ids=prompt.ids,
            max_tokens=_max_tokens(body, prompt, max_model_len, choices),
            min_tokens=body.min_tokens,
            stop_token_ids=body.stop_token_ids,
            logprobs=body.top_count,
            prompt_logprobs=bool(prompt.echo_offsets),
            grammar=grammar,
            seed=body.seed or 0 if body.is_seeded else secrets.randbits(63),
            sampling=sampling,
            ignore_eos=body.ignore_eos,
            speculation=body.speculation,
            prediction_ids=prediction_ids,
            tenant=tenant,
            group=group,
            corpora=body.corpora,
            scope=scope_of(tenant, body.cache_salt),
        )
        for prompt in prompts
    ]


def _sampling(body: BaseRequest, defaults: Mapping[str, float], vocab_size: int) -> Sampling:
    logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
    require_in_vocabulary(logit_bias, vocab_size, "logit_bias")
    given = {name: value for name in Sampling.__struct_fields__ if (value := getattr(body, name)) is not None}
    fields = {**defaults, **given, "logit_bias": logit_bias}
    fields["logits_processors"] = [ProcessorCall(call.name, call.args or {}) for call in body.logits_processors]
    if fields.get("top_k", 0) > vocab_size:
        fields["top_k"] = 0
    if fields.get("top_p") == 0:
        fields |= {"temperature": 0.0, "top_p": 1.0}
    return Sampling(**fields)


def _max_tokens(body: BaseRequest, prompt: Prompt, max_model_len: int, choices: int) -> int:
    if not prompt.ids:
        raise DraftmeshError("The prompt has no tokens.", param=prompt.param)
    max_tokens, rest = body.token_limit, max(1, max_model_len - len(prompt.ids))
    if max_tokens is None or isinstance(body, ChatRequest):  # A chat's limit is only a ceiling.
        max_tokens = min(max_tokens or rest, rest)
    if len(prompt.ids) + max_tokens > max_model_len:
        excess = f"the prompt's {len(prompt.ids)} tokens and {max_tokens} of output make {len(prompt.ids) + max_tokens}"
        raise context_overflow(max_model_len, excess, prompt.param)
    if body.top_count is not None and max_tokens > (most := MAX_OUTPUT_LOGPROBS // (choices * (1 + body.top_count))):
        if body.token_limit is not None:
            message = f"The answer could have more than {MAX_OUTPUT_LOGPROBS} logprobs; ask for at most {most} tokens."
            raise DraftmeshError(message, param="max_tokens")
        max_tokens = most
    if body.min_tokens > max_tokens:
        message = f"`min_tokens` is {body.min_tokens}, but the output may have at most {max_tokens} tokens."
        raise DraftmeshError(message, param="min_tokens")
    return max_tokens
