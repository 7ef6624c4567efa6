"""A chat as a client sends it, with files in its messages, and how it becomes a `Chat` of plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from aiohttp import web

from draftmesh.errors import DraftmeshError, context_overflow
from draftmesh.services.gateway.api.files.attachments import EncodedFile, Piece, TextFile, Unreadable
from draftmesh.services.gateway.api.files.reader import MAX_FILE_CHARS
from draftmesh.services.gateway.api.fitting import (
    file_limits,
    first_that_fits,
    prompt_room,
    truncated,
    truncation_points,
)
from draftmesh.services.gateway.api.state import FILES, model_of, tenant_of
from draftmesh.services.gateway.generation.messages import ChatOptions, Message
from draftmesh.services.gateway.generation.request import Chat
from draftmesh.services.gateway.generation.tools import Tool, ToolChoice

_MAX_CHARS_OF_ALL_FILES = 32 << 20

_ReadPiece = str | TextFile | Unreadable


class Turn(NamedTuple):
    message: Message
    """Its content is a placeholder, which `pieces` replace."""
    pieces: Sequence[Piece]


@dataclass(frozen=True, kw_only=True)
class ClientChat:
    turns: Sequence[Turn]
    options: ChatOptions
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    cache_salt: str | None = None
    may_truncate: bool = False
    """Whether to drop the oldest turns of a chat that does not fit the context."""
    max_prompt_tokens: int | None = None
    """The length to which the chat is shortened. By default, a part of the context is left for the answer."""
    param: str = "messages"

    async def resolve(self, request: web.Request) -> Chat:
        """Puts each file's text in its place, or else a line that tells the model what is missing.

        A client cannot take a file out of its history, so one that is there never causes an error: it is replaced, or
        cut short. A file in the user's newest message is refused instead, since the user can still change that message.
        """
        if not self.turns:
            raise DraftmeshError(f"`{self.param}` holds no message.", param=self.param)
        generator, max_model_len, newest = (
            model_of(request).generator,
            model_of(request).pool.max_model_len(),
            self._newest(),
        )
        contents = await self._read_files(request, newest, max_model_len)
        history = (piece for index, pieces in enumerate(contents) if index != newest for piece in pieces)
        longest = max((len(piece.text) for piece in history if isinstance(piece, TextFile)), default=0)

        def with_files_cut(max_chars: int) -> Chat:
            texts = (_text(own, MAX_FILE_CHARS if i == newest else max_chars) for i, own in enumerate(contents))
            return self._chat(
                [
                    msgspec.structs.replace(turn.message, content=text)
                    for turn, text in zip(self.turns, texts, strict=True)
                ]
            )

        room = self.max_prompt_tokens or prompt_room(max_model_len)
        chat = await first_that_fits(generator, file_limits(longest, max_model_len), with_files_cut, room)
        if not self.may_truncate:
            return chat
        points = truncation_points(chat.messages, self.max_prompt_tokens or max_model_len)
        return await first_that_fits(generator, points, lambda start: self._chat(truncated(chat.messages, start)), room)

    def _chat(self, messages: list[Message]) -> Chat:
        return Chat(
            messages=messages,
            options=self.options,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def _newest(self) -> int | None:
        """Returns the index of the user's newest message, unless the model has already answered it.

        A user's message right after a tool's result does not count. That is where agents put the images that a tool
        returned, because OpenAI's tool messages hold only text.
        """
        turns = self.turns[:-1] if self.options.continue_final_message and len(self.turns) > 1 else self.turns
        roles = [
            (i, turn.message.role) for i, turn in enumerate(turns) if turn.message.role in ("user", "assistant", "tool")
        ]
        if not roles or roles[-1][1] != "user":
            return None
        before = next((role for _, role in reversed(roles) if role != "user"), None)
        return None if before == "tool" else roles[-1][0]

    async def _read_files(self, request: web.Request, newest: int | None, max_model_len: int) -> list[list[_ReadPiece]]:
        contents: list[list[_ReadPiece]] = [[] for _ in self.turns]
        chars = 0
        for index, turn in enumerate(self.turns):
            for piece in turn.pieces:
                if isinstance(piece, EncodedFile):
                    piece = await request.app[FILES].read(piece, tenant_of(request), self.cache_salt)
                if isinstance(piece, Unreadable) and index == newest:
                    message = f"The model cannot be given {piece.what} in the last message, because {piece.reason}."
                    raise DraftmeshError(message, param=self.param)
                if isinstance(piece, TextFile) and (chars := chars + len(piece.text)) > _MAX_CHARS_OF_ALL_FILES:
                    excess = f"the files in `{self.param}` have over {_MAX_CHARS_OF_ALL_FILES} characters"
                    raise context_overflow(max_model_len, excess, self.param)
                contents[index].append(piece)
        return contents


def _text(pieces: Sequence[_ReadPiece], max_file_chars: int) -> str:
    def text_of(piece: _ReadPiece) -> str:
        if isinstance(piece, TextFile):
            return piece.for_prompt(max_file_chars)
        return piece if isinstance(piece, str) else piece.for_prompt()

    return "\n".join(map(text_of, pieces))
