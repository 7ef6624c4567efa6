"""`draftmesh chat`: a conversation in the terminal."""

import asyncio
import re
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from draftmesh.cli.server import ServerSettings, serving
from draftmesh.client.http import Server, request
from draftmesh.client.measure import Target, connect
from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import Positive, checked
from draftmesh.shared.tally import Tally

Json = dict[str, Any]

_COLOURS = {
    "prompt": "cyan",
    "history": "magenta",
    "corpus": "green",
    "recycled": "yellow",
    "draft_model": "bright_blue",
    "mtp": "bright_red",
    "head": "medium_purple1",
}
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not send escape codes.


@dataclass(frozen=True, kw_only=True)
class ChatSettings(ServerSettings):
    model: str | None = field(default=None, kw_only=False)
    """The model to run: a Hugging Face id, a GGUF file, a folder or ollama:NAME:TAG. With --url, the one to ask for."""
    system: str | None = None
    """The system message."""
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """The sampling temperature; 0 is greedy. By default the model's own."""
    max_tokens: Positive | None = None
    """The most tokens in an answer."""


def chat(settings: Annotated[ChatSettings, Parameter(name="*")] = ChatSettings()) -> None:
    """Talk to a model. Each drafted token is coloured by its source."""
    settings = checked(settings)
    settings.check()
    console, notes = (Console(stderr=is_note, highlight=False, soft_wrap=True) for is_note in (False, True))
    opening = [{"role": "system", "content": settings.system}] if settings.system else []
    messages = list(opening)
    if is_interactive := sys.stdin.isatty():
        import readline  # noqa: F401 - Importing it gives `input` editing and a history.
    with serving(settings) as server:
        legend = Text(" ").join(Text(source, colour) for source, colour in _COLOURS.items())
        # The name is kept, so that a model which joins the server later cannot take over the conversation.
        settings = replace(settings, model=asyncio.run(_model_of(server, settings)))
        notes.print(f"Talking to {settings.model}.", markup=False)
        notes.print(Text.assemble("Drafted from: ", legend, "\nCtrl-C stops an answer, /clear resets, Ctrl-D quits."))
        while True:
            try:
                question = input("\n> " * is_interactive).encode(errors="replace").decode()
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                continue
            except EOFError:
                return
            if question.strip() in ("/bye", "/exit"):
                return
            if question.strip() == "/clear":
                messages = list(opening)
            elif question.strip():
                turn = [{"role": "user", "content": question}, {"role": "assistant", "content": ""}]
                try:
                    tally = asyncio.run(_answer(server, settings, [*messages, turn[0]], turn[1], console))
                    notes.print(Text(tally.describe(), "dim"))
                except KeyboardInterrupt:
                    notes.print(Text("Stopped.", "dim"))
                except DraftmeshError as error:
                    if not is_interactive:
                        raise
                    advice = " /clear starts again." * ("context length" in str(error))
                    notes.print(Text(f"{error}{advice}", "red"))
                messages += turn if turn[1]["content"] else []


async def _model_of(server: Server, settings: ChatSettings) -> str:
    async with connect(server.url, model=settings.model, api_key=server.api_key) as target:
        return str(target.fields["model"])


async def _answer(server: Server, settings: ChatSettings, messages: list[Json], reply: Json, console: Console) -> Tally:
    """Prints the answer as it comes, and adds it to `reply`."""
    tally, sources, first_s = Tally(), Counter[str](), None
    sampling = {name: value for name in ("temperature", "max_tokens") if (value := getattr(settings, name)) is not None}
    async with connect(server.url, model=settings.model, api_key=server.api_key, **sampling) as target:
        try:
            async for chunk in _chunks(target, messages):
                if usage := chunk.get("usage"):
                    if first_s is None:
                        first_s, first_tokens = time.monotonic(), usage["completion_tokens"]
                    tally.prompt_tokens, tally.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
                    tally.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                    tally.decode_tokens = tally.output_tokens - first_tokens
                    tally.decode_seconds = time.monotonic() - first_s
                if metrics := chunk.get("metrics"):
                    tally.steps = metrics["num_steps"]
                    sources.update({name: own["accepted"] for name, own in metrics["draft_sources"].items()})
                for choice in chunk["choices"]:
                    reply["content"] += (text := choice["delta"].get("content") or "")
                    if reasoning := choice["delta"].get("reasoning_content"):
                        reply["reasoning_content"] = reply.get("reasoning_content", "") + reasoning
                    for piece in choice.get("sources", [{"text": text, "source": None}]):
                        style = _COLOURS.get(piece["source"], "") + " italic" * bool(reasoning)
                        console.out(_CONTROL.sub("", piece["text"]), style=style.strip() or None, end="")
        finally:
            console.line()
    return msgspec.structs.replace(tally, by_source=+sources)


async def _chunks(target: Target, messages: list[Json]) -> AsyncIterator[Json]:
    options = {"include_usage": True}
    if target.is_draftmesh:
        options |= {"continuous_usage_stats": True, "include_sources": True}
    body = {**target.fields, "messages": messages, "stream": True, "stream_options": options}
    async with request(target.client, "POST", f"{target.url}/v1/chat/completions", body) as response:
        async for line in response.content:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                if error := (chunk := msgspec.json.decode(data, type=Json)).get("error"):
                    raise DraftmeshError(error["message"])
                yield chunk
