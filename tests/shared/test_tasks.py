import asyncio
from contextlib import suppress

from draftmesh.shared.tasks import repeating


async def test_a_repeated_action_that_swallows_its_cancellation_is_not_called_again():
    started, calls = asyncio.Event(), []

    async def action():
        calls.append("called")
        if started.is_set():
            raise asyncio.CancelledError  # Without this, the block below would never end.
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    async with repeating("swallowing", action, 0):
        await started.wait()
    assert calls == ["called"]
