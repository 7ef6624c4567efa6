"""Following our own workers, which name their event endpoints and keys in their heartbeats."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from draftmesh.services.kv_index.feed import Feed
from draftmesh.services.kv_index.stream import Sink
from draftmesh.services.kv_index.subscriber import Connector
from draftmesh.shared.external_backends import pod_of
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.tasks import repeating

_POLL_S = 0.5


@asynccontextmanager
async def following_workers(sink: Sink, settings: StoreSettings, model_name: str | None) -> AsyncIterator[None]:
    """Subscribes to the KV events of every worker that the store lists for the model, or for any without one.

    As in the gateway, a worker that the store no longer lists is kept for as long as it stays connected.
    """
    followed: dict[Feed, tuple[Connector, AsyncExitStack]] = {}

    async def refresh() -> None:
        workers = await (store.workers(model_name) if model_name else store.every_worker())
        listed = {
            Feed(each.kv_events, each.kv_replay, pod_of(each.url), each.model_name)
            for each in workers
            if each.kv_events
        }
        for feed in followed.keys() - listed:
            if not followed[feed][0].connected:
                await followed.pop(feed)[1].aclose()
        kept = {endpoint for feed in followed.keys() - listed for endpoint in (feed.endpoint, feed.replay)}
        for endpoint in sink.keys.keys() - kept:
            del sink.keys[endpoint]
        sink.keys.update(pair for worker in workers for pair in worker.kv_keys.items())
        for feed in listed - followed.keys():
            connector, stack = followed[feed] = Connector(sink, feed, 0, None), AsyncExitStack()
            await stack.enter_async_context(connector.running())

    try:
        async with open_store(settings) as store, repeating("finding workers", refresh, _POLL_S):
            yield
    finally:
        for _, stack in followed.values():
            await stack.aclose()
