"""/v1/completions and /v1/chat/completions."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from aiohttp import web

from draftmesh.services.gateway.answering.delivery import Stream, Whole
from draftmesh.services.gateway.answering.replies import ChatReply, CompletionReply, Reply
from draftmesh.services.gateway.answering.samples import Samples
from draftmesh.services.gateway.asking.body import Request, parse_request, read_body
from draftmesh.services.gateway.asking.jobs import Prompt, jobs_for, require_in_vocabulary
from draftmesh.services.gateway.asking.schema import BaseRequest, ChatRequest, CompletionRequest, chat_options
from draftmesh.services.gateway.asking.tools import plan_tool_use
from draftmesh.services.gateway.backends.failover import Failover
from draftmesh.services.gateway.models import require_model
from draftmesh.services.gateway.state import CLIENT, ENCODER, POOL, RETRIES, SETTINGS, SPELLER

routes = web.RouteTableDef()


@routes.post("/v1/completions")
async def complete(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await read_request(request, CompletionRequest)
    prompts = [await _raw_prompt(request.app, body, given) for given in body.prompts]
    return await _answer(request, body, prompts, CompletionReply, arrived_s)


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await read_request(request, ChatRequest)
    encoder = request.app[ENCODER]
    use = plan_tool_use(body.tools, body.tool_choice, body.parallel_tool_calls, encoder.template.convention)
    options = chat_options(body.add_generation_prompt, body.continue_final_message, body.chat_template_kwargs)
    ids = await encoder.chat(body.conversation, request.app[POOL].max_model_len(), use.shown if use else (), options)
    continued = body.conversation[-1].text if body.continue_final_message else ""
    use = use and replace(use, starts_in_reasoning=encoder.opens_reasoning(ids, continued))
    prompt = Prompt(ids, "messages", continued=ids if continued else (), tools=use)
    return await _answer(request, body, [prompt], ChatReply, arrived_s)


async def read_request(request: web.Request, kind: type[Request]) -> Request:
    body = parse_request(await read_body(request), kind)
    require_model(request.app, body.model)
    return body


async def _raw_prompt(app: web.Application, body: CompletionRequest, given: str | list[int]) -> Prompt:
    max_model_len = app[POOL].max_model_len()
    ids = await app[ENCODER].text(given, max_model_len) if isinstance(given, str) else given
    require_in_vocabulary(ids, app[POOL].vocab_size(), "prompt")
    if not body.echo or len(ids) > max_model_len:  # No work goes into a prompt that is about to be refused.
        return Prompt(ids, "prompt", continued=ids)
    text, offsets = await asyncio.to_thread(app[SPELLER].echo, given)
    return Prompt(ids, "prompt", continued=ids, echo=text, echo_offsets=() if body.logprobs is None else offsets)


async def _answer(
    request: web.Request, body: BaseRequest, prompts: Sequence[Prompt], reply_type: type[Reply], arrived_s: float
) -> web.StreamResponse:
    app = request.app
    jobs = await jobs_for(request, body, prompts)
    groups = [Samples(app, body, index, prompt, jobs[index]) for index, prompt in enumerate(prompts)]
    choices = [choice for samples in groups for choice in samples.choices]
    prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
    reply = reply_type(app[SETTINGS].model_name, body, prompt_tokens, choices, app[SPELLER], prompts[0].tools)
    delivery = Stream(reply, request) if body.stream else Whole(reply)
    failover = Failover(app[POOL], app[CLIENT], app[RETRIES])
    return await delivery.respond([run for samples in groups for run in samples.runs(failover, delivery, arrived_s)])
