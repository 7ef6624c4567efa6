"""`draftmesh chat`: a conversation in the terminal, or one answer."""

import asyncio
import os
import re
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter, Token
from rich.console import Console
from rich.text import Text

from draftmesh.cli.server import ServerSettings, serving
from draftmesh.client.http import Server, client_of, request
from draftmesh.client.measure import Target, connect
from draftmesh.client.models import card_named, fetch_cards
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
_COMMAND = re.compile(r"/[a-z?]+(?=\s|$)|/$", re.IGNORECASE)  # A path such as /etc/hosts is not one.
_HELP = """\
/clear  Forget the conversation.
/bye    Quit, as /exit, /quit and Ctrl-D do.
/help   Show this.
Ctrl-C stops an answer. To send a line that looks like a command, start it with //."""


class _FromCommandLine(str):
    """A --model that was typed. Unlike that of a variable or of --config, no argument replaces it."""


def _marked(_: object, tokens: Sequence[Token]) -> str:
    return _FromCommandLine(tokens[0].value) if tokens[0].source == "cli" else tokens[0].value


@dataclass(frozen=True, kw_only=True)
class ChatSettings(ServerSettings):
    model: Annotated[str | None, Parameter(converter=_marked)] = None
    """The model, if it is not the first argument."""
    system: str | None = None
    """The system message."""
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """The sampling temperature; 0 is greedy. By default the model's own."""
    max_tokens: Positive | None = None
    """The most tokens in an answer."""


def chat(
    *arguments: Annotated[str, Parameter(name="MODEL [QUESTION]", show_env_var=False)],
    settings: Annotated[ChatSettings, Parameter(name="*")] = ChatSettings(),
) -> None:
    """Talk to a model. Each drafted token is coloured by its source.

    Parameters
    ----------
    arguments
        The model to run: a Hugging Face id, a GGUF file, a folder or ollama:NAME:TAG. With --url, the one to ask for.
        A question is answered once, with any text that is piped in put before it.
    """
    model, question = _model_and_question(arguments, settings)
    if question is not None and question.strip() in ("/help", "/?"):
        print(_HELP)
        return
    settings = checked(replace(settings, model=model))
    settings.check()
    if question is not None:
        question = _with_piped_text(question)
    with serving(settings) as server:
        # The name is kept, so that a model which joins the server later cannot take over the conversation.
        conversation = _Conversation(server, replace(settings, model=asyncio.run(_model_of(server, settings))))
        if question is None:
            conversation.run()
            return
        tally = conversation.ask(question)
        if sys.stderr.isatty():
            conversation.note(tally.describe())


def _model_and_question(arguments: tuple[str, ...], settings: ChatSettings) -> tuple[str | None, str | None]:
    model = settings.model and str(settings.model)
    if arguments and not isinstance(settings.model, _FromCommandLine) and _is_model(arguments[0], settings):
        model, arguments = arguments[0], arguments[1:]
    return model, " ".join(arguments) if arguments else None


def _is_model(argument: str, settings: ChatSettings) -> bool:
    """Several words are a question, unless a file or one of the server's models has that name."""
    if len(argument.split()) < 2:
        return argument not in ("/help", "/?")
    if not settings.url:
        return os.path.exists(os.path.expanduser(argument))  # noqa: PTH110, PTH111 - Path raises for a long text.

    async def is_listed(url: str) -> bool:
        async with client_of(url, settings.api_key) as (client, url):
            return card_named(await fetch_cards(client, url), argument) is not None

    return asyncio.run(is_listed(settings.url))


def _with_piped_text(question: str) -> str:
    try:
        piped = "" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DraftmeshError("The text that is piped in is not UTF-8.") from None
    if not (text := "\n\n".join(part for part in (piped.rstrip(), question) if part.strip())):
        raise DraftmeshError("The question is empty.")
    return text


class _Conversation:
    def __init__(self, server: Server, settings: ChatSettings) -> None:
        self._server, self._settings = server, settings
        self._console, self._notes = (Console(stderr=each, highlight=False, soft_wrap=True) for each in (False, True))
        self._opening = [{"role": "system", "content": settings.system}] if settings.system else []
        self._turns: list[Json] = []

    def note(self, text: str, style: str = "dim") -> None:
        self._notes.print(Text(text, style))

    def ask(self, question: str) -> Tally:
        """Prints the answer. One that was cut short stays in the conversation as far as it came."""
        asked = {"role": "user", "content": question.encode(errors="replace").decode()}
        messages, reply = [*self._opening, *self._turns, asked], {"role": "assistant", "content": ""}
        try:
            return asyncio.run(_answer(self._server, self._settings, messages, reply, self._console))
        finally:
            self._turns += [asked, reply] if reply["content"] else []

    def run(self) -> None:
        """Takes each line of the input as a turn or a command."""
        if is_interactive := sys.stdin.isatty():
            import readline  # noqa: F401 - Importing it gives `input` editing and a history.
        legend = Text(" ").join(Text(source, colour) for source, colour in _COLOURS.items())
        self.note(f"Talking to {self._settings.model}.", "")
        self._notes.print(Text.assemble("Drafted from: ", legend, "\nCtrl-D quits, and /help lists the commands."))
        while True:
            try:
                line = input("\n> " * is_interactive)
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                continue
            except EOFError:
                return
            if command := _COMMAND.match(line.strip()):
                if not self._obey(command[0].lower()):
                    return
            elif line.strip():
                self._take_turn(line[1:] if line[:1] == "/" and _COMMAND.match(line[1:]) else line, is_interactive)

    def _obey(self, command: str) -> bool:
        """Returns whether to go on."""
        if command in ("/bye", "/exit", "/quit"):
            return False
        if command == "/clear":
            self._turns = []
        elif command in ("/help", "/?", "/"):
            self.note(_HELP, "")
        else:
            self.note(f"There is no command {command}, and nothing was sent. /help lists them.", "red")
        return True

    def _take_turn(self, question: str, is_interactive: bool) -> None:
        try:
            self.note(self.ask(question).describe())
        except KeyboardInterrupt:
            self.note("Stopped.")
        except DraftmeshError as error:
            if not is_interactive:
                raise
            self.note(f"{error}" + " /clear starts again." * ("context length" in str(error)), "red")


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
