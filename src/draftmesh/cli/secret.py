"""`draftmesh secret`: printing the secret with which the services authenticate each other."""

import asyncio
import secrets
from typing import Annotated

from cyclopts import Parameter

from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store


def secret(*, settings: Annotated[StoreSettings, Parameter(name="*")] = StoreSettings()) -> None:
    """Print the secret that workers and ingest servers require of callers. Whoever has it can act as any tenant."""

    async def read() -> str:
        async with open_store(settings) as store:
            return await store.secret(secrets.token_hex(32))

    print(asyncio.run(read()))
