"""What the services share at run time: corpora, trained heads, and worker heartbeats."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store.base import Store
from draftmesh.shared.store.folder import FolderStore


@asynccontextmanager
async def open_store(settings: StoreSettings) -> AsyncIterator[Store]:
    """Opens the Redis store if the settings name one, otherwise the folder store. No connection is made yet."""
    store: Store = FolderStore(settings.data_path / "store")
    if settings.redis_url:
        from draftmesh.shared.store.redis import RedisStore  # The Redis client is slow to import.

        store = RedisStore(settings.redis_url)
    async with aclosing(store):
        yield store
