"""llama.cpp's /infill, which editors call for completions."""

import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from draftmesh.services.gateway.api.body import read_request
from draftmesh.services.gateway.api.fields import (
    MAX_SAMPLES,
    MAX_STOPS,
    NO_LIMIT,
    Count,
    GenerationRequest,
    Stop,
    TokenLimit,
)
from draftmesh.services.gateway.api.foreign_fields import completion_fields
from draftmesh.services.gateway.api.sse import EventStream, StreamFormat, event
from draftmesh.services.gateway.api.state import generate, tenant_of
from draftmesh.services.gateway.generate import Result
from draftmesh.services.gateway.generation.events import Output
from draftmesh.services.gateway.generation.request import Infill
from draftmesh.shared.error_body import envelope_of
from draftmesh.shared.responses import json_response
from draftmesh.shared.traffic import ERROR_EVENT

_MAX_FILES = 256
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_STREAM = StreamFormat(error=lambda error: event(envelope_of(error)))

routes = web.RouteTableDef()


class OtherFile(msgspec.Struct, frozen=True):
    text: str
    filename: str = ""


class InfillRequest(GenerationRequest, frozen=True, kw_only=True):
    """Fills the gap between `input_prefix`, with `prompt` after it, and `input_suffix`."""

    refused: ClassVar = completion_fields("`n_predict`", "`stop`")

    input_prefix: str
    input_suffix: str
    prompt: str = ""
    input_extra: Annotated[list[OtherFile], Meta(max_length=_MAX_FILES)] = []
    n_predict: Annotated[TokenLimit, Meta(description="A ceiling; 0 only reads the prompt.")] = NO_LIMIT
    n_cmpl: Annotated[int, Meta(ge=1, le=MAX_SAMPLES, description="Samples; several are answered as an array.")] = 1
    n_indent: Annotated[Count, Meta(description="End before a line that is indented less.")] = 0
    t_max_predict_ms: Annotated[float, Meta(description="After this long, end at the next line; 0 or less is off.")] = 0
    stop: Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    samplers: Annotated[
        list[Literal["temperature", "top_k", "top_p", "min_p", "infill"]] | None,
        Meta(description="Those that are left out are off. With infill, the likeliest token is taken."),
    ] = None

    def with_samplers(self) -> "InfillRequest":
        if self.samplers is None:
            return self
        off = {name: value for name, value in _OFF.items() if name not in self.samplers}
        return msgspec.structs.replace(self, **off | ({"temperature": 0.0} if "infill" in self.samplers else {}))


class Filling(msgspec.Struct):
    """The answer, or one event of its stream. The counts stand as they are so far."""

    index: int
    content: str
    stop: bool
    stop_type: Literal["none", "eos", "word", "limit"]
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: bool


@routes.post("/infill")
async def fill_in(request: web.Request) -> web.StreamResponse:
    arrived_s = time.monotonic()
    body = (await read_request(request, InfillRequest, _STREAM)).with_samplers()
    files = [(file.filename, file.text) for file in body.input_extra]
    gap = Infill(
        prefix=body.input_prefix + body.prompt,
        suffix=body.input_suffix,
        other_files=files,
        # An editor fills the cache with an `n_predict` of 0, so that prompt is cut like one without a limit.
        answer_room=max(0, body.n_predict),
        param="input_suffix",
    )
    limit = None if body.n_predict == NO_LIMIT else max(1, body.n_predict)
    generation = body.generation(gap, tenant_of(request), n=body.n_cmpl, max_tokens=limit, stops=body.stop)
    result = await generate(request, generation, arrived_s)
    async with aclosing(result.events):
        if not body.stream:
            whole = await _whole_fillings(body, result)
            return json_response(whole if body.n_cmpl > 1 else whole[0])
        stream = EventStream(request)
        request[ERROR_EVENT] = _STREAM.error
        async with stream.kept_alive():
            async for filling in _fillings(body, result):
                await stream.open()
                await stream.send(event(filling))
    await stream.response.write_eof()
    return stream.response


async def _whole_fillings(body: InfillRequest, result: Result) -> list[Filling]:
    by_choice: list[list[Filling]] = [[] for _ in result.choices]
    async for filling in _fillings(body, result):
        by_choice[filling.index].append(filling)
    return [msgspec.structs.replace(own[-1], content="".join(each.content for each in own)) for own in by_choice]


async def _fillings(body: InfillRequest, result: Result) -> AsyncIterator[Filling]:
    """A line's indentation is held back until the line is known to belong."""
    held, started_s = [""] * len(result.choices), dict[int, float]()
    async for output in result.events:
        if not isinstance(output, Output):
            continue
        index, choice, now_s = output.choice, result.choices[output.choice], time.monotonic()
        is_late = 0 < body.t_max_predict_ms < 1000 * (now_s - started_s.setdefault(index, now_s))
        text = held[index] + output.text * bool(body.n_predict)
        lines = (line for line in re.finditer(r"\n([ \t]*)\S", text) if is_late or len(line[1]) < body.n_indent)
        if cut := next(lines, None):
            text = text[: cut.start() + 1]
            choice.end()
        elif not output.finish_reason:
            open_line = re.search(r"\n[ \t]*\Z", text)
            text, held[index] = (text[: open_line.start()], open_line[0]) if open_line else (text, "")
        kind: Literal["none", "eos", "word", "limit"] = "limit" if cut or output.finish_reason == "length" else "none"
        if kind == "none" and output.finish_reason:
            kind = "word" if choice.stop_string else "eos"
        yield Filling(
            index=index,
            content=text,
            stop=kind != "none",
            stop_type=kind,
            tokens_predicted=len(choice.output_ids),
            tokens_evaluated=result.prompt_tokens,
            tokens_cached=choice.cached_tokens,
            truncated=result.truncated,
        )
