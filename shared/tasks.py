"""Background tasks that are cancelled and awaited when their owner ends."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import TypeVar

import structlog

from draftmesh.errors import DraftmeshError

Item = TypeVar("Item")

log = structlog.get_logger()


@asynccontextmanager
async def repeating(
    name: str, action: Callable[[], Awaitable[None]], interval_s: float | Callable[[], float]
) -> AsyncIterator[None]:
    """Calls `action` at once, and again every `interval_s`, while the block runs.

    A failure that repeats is logged only the first time.
    """
    has_ended = False

    async def loop() -> None:
        last_failure = None
        while True:
            try:
                await action()
                last_failure = None
            except Exception as error:
                if repr(error) != last_failure:
                    log.warning(f"{name} failed", cause=str(error), exc_info=not isinstance(error, DraftmeshError))
                last_failure = repr(error)
            # The action may have swallowed its cancellation. Python 3.11's `wait_for`, which redis calls for every
            # command, does so if the result arrives at the same moment.
            if has_ended:
                return
            await asyncio.sleep(interval_s() if callable(interval_s) else interval_s)

    task = asyncio.create_task(loop(), name=name)
    try:
        yield
    finally:
        has_ended = True
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def merged(streams: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
    """Yields the items of all streams as they arrive. A stream resumes only once its item has been handled.

    The first failure is raised, and closing the result ends all streams.
    """
    return streams[0] if len(streams) == 1 else _merged(streams)


async def _merged(streams: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
    queue: asyncio.Queue[tuple[Item, asyncio.Event] | Exception | None] = asyncio.Queue()

    async def forward(stream: AsyncGenerator[Item, None]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    queue.put_nowait((item, handled := asyncio.Event()))
                    await handled.wait()
        except Exception as error:
            queue.put_nowait(error)
        else:
            queue.put_nowait(None)

    tasks = [asyncio.create_task(forward(stream)) for stream in streams]
    try:
        for _ in tasks:
            while entry := await queue.get():
                if isinstance(entry, Exception):
                    raise entry
                item, handled = entry
                yield item
                handled.set()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
