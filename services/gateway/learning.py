"""`--learn`: finished outputs on their way to the ingest server, which keeps a rolling corpus of them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import msgspec
from aiohttp import ClientSession

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.shared.error_body import error_from_response
from draftmesh.shared.learning import LEARN_PATH, MAX_BATCH_TOKENS, Outputs, RecentOutputs
from draftmesh.shared.tasks import repeating
from draftmesh.shared.wire import MSGPACK

_SEND_INTERVAL_S = 1.0
_SEND_TIMEOUT_S = 10.0
_SHUTDOWN_FLUSH_S = 1.0


class Learner:
    """Collects finished outputs and sends them to the ingest server.

    Without `ingest` it keeps nothing. While that server is down it keeps the newest `MAX_BATCH_TOKENS`.
    """

    def __init__(self, ingest: IngestClient | None, tokenizer_fingerprint: str, vocab_size: int) -> None:
        self._ingest = ingest
        self._vocab_size = vocab_size
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._unsent = RecentOutputs(MAX_BATCH_TOKENS)

    def add(self, tenant: str, output_ids: Sequence[int]) -> None:
        if self._ingest:
            self._unsent.add(tenant, output_ids)

    @asynccontextmanager
    async def sending(self, client: ClientSession) -> AsyncIterator[None]:
        if not self._ingest:
            yield
            return
        async with repeating("learning", lambda: self._send(client), _SEND_INTERVAL_S):
            yield
        with suppress(DraftmeshError, TimeoutError):
            await asyncio.wait_for(self._send(client), _SHUTDOWN_FLUSH_S)

    async def _send(self, client: ClientSession) -> None:
        if not (self._ingest and (batch := list(self._unsent))):
            return
        outputs = [(output.tenant, output.ids.tolist()) for output in batch]
        body = msgspec.msgpack.encode(Outputs(self._tokenizer_fingerprint, outputs, self._vocab_size))
        try:
            async with (
                asyncio.timeout(_SEND_TIMEOUT_S),
                self._ingest.request(client, "POST", LEARN_PATH, {"Content-Type": MSGPACK}, body) as answer,
            ):
                if not answer.ok:
                    raise error_from_response(answer.status, await answer.read())
        except TimeoutError:
            raise DraftmeshError("The ingest server does not answer.", status=503) from None
        self._unsent.remove(batch)
