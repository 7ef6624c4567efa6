"""Shortening a chat until it fits the context.

A chat is shortened only in coarse steps. So as it grows from turn to turn, its start seldom changes and stays cached.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.files.reader import MAX_FILE_CHARS
from draftmesh.services.gateway.generate import Generator
from draftmesh.services.gateway.generation.messages import Message
from draftmesh.services.gateway.generation.request import Chat

_ANSWER_SHARE = 8  # A chat fits if it leaves one part in this many of the context for the answer.


def prompt_room(max_model_len: int) -> int:
    return max_model_len - max_model_len // _ANSWER_SHARE


async def first_that_fits(
    generator: Generator, steps: Sequence[int], shortened: Callable[[int], Chat], room: int
) -> Chat:
    """Each of `steps` gives a shorter chat than the one before. If none fits in `room` tokens, returns the last."""
    low, high = 0, len(steps) - 1
    while low < high:
        middle = (low + high) // 2 if low else 0  # Most chats fit as they are.
        low, high = (low, middle) if await _fits(generator, shortened(steps[middle]), room) else (middle + 1, high)
    return shortened(steps[low])


async def _fits(generator: Generator, chat: Chat, room: int) -> bool:
    try:
        prompt = await generator.encode_chat(chat, speculation=False)
    except DraftmeshError as error:
        if error.code != "context_length_exceeded":
            raise
        return False
    return len(prompt.ids) <= room


def file_limits(longest_chars: int, max_model_len: int) -> list[int]:
    """Returns the limits to try on each file's characters. The last leaves a file about 3% of the context."""
    limits = [8 * max_model_len >> halvings for halvings in range(7)]
    whole = min(longest_chars, limits[0], MAX_FILE_CHARS)
    return [whole, *(limit for limit in limits if limit < whole)]


def truncation_points(messages: Sequence[Message], max_model_len: int) -> list[int]:
    """Returns the indexes at which a truncated chat may start, about an eighth of the context apart.

    None of them parts a tool's result from its call. The last one drops all that can be dropped.
    """
    offsets = [0, *accumulate(message.chars for message in messages)]
    starts = [index for index, message in enumerate(messages) if message.role in ("user", "assistant")]
    points = [0]
    for index in starts:
        if offsets[index] - offsets[points[-1]] >= max_model_len // 2 or (index and index == starts[-1]):
            points.append(index)
    return points


def truncated(messages: Sequence[Message], start: int) -> list[Message]:
    """Drops the messages before `start`, except the leading instructions and the question that is being answered."""
    instructions = next((i for i, message in enumerate(messages) if message.role not in ("system", "developer")), 0)
    if start <= instructions:
        return list(messages)
    questions = [message for message in messages[:start] if message.role == "user"]
    return [*messages[:instructions], *(questions[-1:] if messages[start].role != "user" else ()), *messages[start:]]
