"""/v1/completions and /v1/chat/completions."""

import hashlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass

from aiohttp import web

from draftmesh.services.gateway.choice import Choice
from draftmesh.services.gateway.metrics import AnswerMeter
from draftmesh.services.gateway.models import require_model
from draftmesh.services.gateway.replies import DONE, ChatReply, CompletionReply, Reply, event
from draftmesh.services.gateway.schema import (
    BaseRequest,
    ChatRequest,
    CompletionRequest,
    Request,
    StreamOptions,
    parse_request,
)
from draftmesh.services.gateway.state import CLIENT, ENCODER, LEARNER, METRICS, POOL, SETTINGS, tenant_of
from draftmesh.services.gateway.text import Detokenizer
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.service import json_response
from draftmesh.shared.wire import GenerateRequest, Sampling, Step

routes = web.RouteTableDef()


@dataclass(frozen=True)
class _Prompt:
    ids: list[int]
    param: str
    """The request field that it came from."""
    continued: Sequence[int] = ()
    """Tokens whose text the answer continues, which decides whether it may start with a space."""


@routes.post("/v1/completions")
async def complete(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await _read(request, CompletionRequest)
    pool = request.app[POOL]
    if isinstance(body.prompt, str):
        ids = await request.app[ENCODER].text(body.prompt, pool.max_model_len())
    else:
        ids = body.prompt
        vocab_size = min(worker.info.vocab_size for worker in pool.require_ready())
        if max(ids) >= vocab_size:
            raise DraftmeshError(f"The token id {max(ids)} is outside the vocabulary of {vocab_size}.", param="prompt")
    return await _answer(request, body, _Prompt(ids, "prompt", continued=ids), CompletionReply, arrived_s)


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await _read(request, ChatRequest)
    ids = await request.app[ENCODER].chat(body.messages, request.app[POOL].max_model_len())
    return await _answer(request, body, _Prompt(ids, "messages"), ChatReply, arrived_s)


async def _read(request: web.Request, kind: type[Request]) -> Request:
    # A web page can post other types to a local server without asking it first.
    if request.content_type != "application/json":
        raise DraftmeshError("Send the body with the header `Content-Type: application/json`.")
    body = parse_request(await request.read(), kind)
    require_model(request.app, body.model)
    return body


async def _answer(
    request: web.Request, body: BaseRequest, prompt: _Prompt, reply_type: type[Reply], arrived_s: float
) -> web.StreamResponse:
    app = request.app
    job = await _job(request, body, prompt)
    choice = Choice(0, Detokenizer(app[ENCODER].tokenizer, prompt.continued), body.stops)
    reply = reply_type(app[SETTINGS].model_name, len(prompt.ids), [choice], body.stream_options or StreamOptions())
    meter = AnswerMeter(app[METRICS], choice, len(prompt.ids), arrived_s)
    async with app[POOL].generate(app[CLIENT], job) as steps, aclosing(_pieces(steps, choice, meter)) as pieces:
        response: web.StreamResponse
        if body.stream:
            response = await _stream(request, reply, pieces)
        else:
            response = json_response(reply.whole(["".join([text async for _, text in pieces])]))
        if choice.finish_reason and not body.cache_salt:
            app[LEARNER].add(job.tenant, choice.output_ids)
        return response


async def _job(request: web.Request, body: BaseRequest, prompt: _Prompt) -> GenerateRequest:
    max_model_len, encoder = request.app[POOL].max_model_len(), request.app[ENCODER]
    if not prompt.ids:
        raise DraftmeshError("The prompt has no tokens.", param=prompt.param)
    max_tokens = body.token_limit or max(1, max_model_len - len(prompt.ids))
    if len(prompt.ids) + max_tokens > max_model_len:
        raise DraftmeshError(
            f"The prompt's {len(prompt.ids)} tokens and {max_tokens} of output make {len(prompt.ids) + max_tokens}, "
            f"but the model's context holds {max_model_len}.",
            param=prompt.param,
            code="context_length_exceeded",
        )
    return GenerateRequest(
        prompt_ids=prompt.ids,
        max_tokens=max_tokens,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        sampling=Sampling(temperature=body.temperature, top_n_sigma=body.top_n_sigma),
        ignore_eos=body.ignore_eos,
        speculation=body.speculation,
        prediction_ids=await encoder.prediction(body.prediction.text, max_model_len) if body.prediction else [],
        tenant=tenant_of(request),
        corpora=body.corpora,
        scope=hashlib.sha256(body.cache_salt.encode()).hexdigest() if body.cache_salt else "",
    )


async def _pieces(
    steps: AsyncIterator[Step], choice: Choice, meter: AnswerMeter
) -> AsyncGenerator[tuple[Choice, str], None]:
    with closing(meter):
        async for step in steps:
            text = choice.advance(step)
            meter.step()
            if text or choice.steps == 1 or choice.finish_reason:  # Clients time the first token by the first chunk.
                yield choice, text
            if choice.finish_reason:
                return


async def _stream(request: web.Request, reply: Reply, pieces: AsyncIterator[tuple[Choice, str]]) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    )
    await response.prepare(request)
    try:
        async for choice, text in pieces:
            await response.write(reply.chunk(choice, text))
        await response.write(reply.ending())
    except DraftmeshError as error:
        await response.write(event(error.envelope()) + DONE)
    except ConnectionError:
        pass  # The client has gone.
    return response
