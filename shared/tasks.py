"""Background tasks with an owner."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import structlog

from draftmesh.shared.errors import DraftmeshError

log = structlog.get_logger()


@asynccontextmanager
async def repeating(
    name: str, action: Callable[[], Awaitable[None]], interval_s: float | Callable[[], float]
) -> AsyncIterator[None]:
    """Calls `action` now and then every `interval_s` while the block runs. A lasting failure is logged once."""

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
            await asyncio.sleep(interval_s() if callable(interval_s) else interval_s)

    task = asyncio.create_task(loop(), name=name)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
