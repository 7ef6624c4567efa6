"""`draftmesh secret`: printing the secret with which the services authenticate each other."""

import asyncio
import secrets
from typing import Annotated

from cyclopts import Parameter

from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store


def secret(*, renew: bool = False, settings: Annotated[StoreSettings, Parameter(name="*")] = StoreSettings()) -> None:
    """Print the secret that workers and ingest servers require of callers. Whoever has it can act as any tenant.

    Parameters
    ----------
    renew
        Replace the secret first. A running service also accepts the old one until it restarts.
    """

    async def read() -> str:
        async with open_store(settings) as store:
            if renew:
                await store.replace_secret(secrets.token_hex(32))
            return await store.secret(secrets.token_hex(32))

    print(asyncio.run(read()))
