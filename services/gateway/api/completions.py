"""OpenAI's /v1/completions."""

import time
from collections.abc import Sequence

from aiohttp import web
from msgspec import UNSET

from draftmesh.services.gateway.api.answers import Completion, CompletionChoice
from draftmesh.services.gateway.api.body import read_request
from draftmesh.services.gateway.api.logprobs import completion_logprobs
from draftmesh.services.gateway.api.reply import STREAM, Reply
from draftmesh.services.gateway.api.requests import CompletionRequest
from draftmesh.services.gateway.api.state import tenant_of
from draftmesh.services.gateway.generation.events import Output
from draftmesh.services.gateway.generation.request import Infill, RawPrompts

routes = web.RouteTableDef()


@routes.post("/v1/completions")
async def complete(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = await read_request(request, CompletionRequest, STREAM)
    gap = Infill(prefix=str(body.prompt), suffix=body.suffix, param="suffix") if body.suffix else None
    generation = body.to_generation(gap or RawPrompts(body.prompts, body.echo), body.logprobs, tenant_of(request))
    return await _CompletionReply(request, generation).send(body, arrived_s)


class _CompletionReply(Reply):
    id_prefix = "cmpl-"

    def whole(self, outputs: Sequence[Output]) -> Completion:
        return Completion(**self.head, choices=list(map(self._choice, outputs)))

    def chunk(self, outputs: Sequence[Output]) -> Completion:
        return self.whole(outputs)

    def _choice(self, output: Output) -> CompletionChoice:
        assert output.finish_reason != "tool_calls"  # A raw prompt has no tools.
        logprobs = None if self.generation.logprobs is None else completion_logprobs(self.token_bytes, output.scored)
        sources = UNSET if output.sources is None else output.sources
        return CompletionChoice(output.choice, output.text, logprobs, output.finish_reason, sources)
