"""The client of kv-index. When that is slow or down, routing falls back to load."""

import asyncio

import msgspec
import structlog
from aiohttp import ClientError, ClientSession

from draftmesh.shared.kv_score import ScoreReply, ScoreRequest
from draftmesh.shared.traffic import request_id_header

DEADLINE_S = 0.1

log = structlog.get_logger()


class IndexClient:
    """After one failure, no request asks kv-index again until `probe` has had an answer in time."""

    def __init__(self, url: str, model_name: str) -> None:
        self.up = True
        self._url = url.rstrip("/")
        self._model_name = model_name
        self._block_size = 1

    def could_hold(self, prompt_ids: list[int]) -> bool:
        return len(prompt_ids) > self._block_size

    async def cached_tokens(self, client: ClientSession, prompt_ids: list[int], scope: str) -> dict[str, int] | None:
        """Returns each pod's cached tokens, or None if kv-index does not answer.

        The prompt's last token is left out, since a backend always computes it for its logits.
        """
        return await self._ask(client, prompt_ids[:-1], scope) if self.up else None

    async def probe(self, client: ClientSession) -> None:
        if not self.up and await self._ask(client, [0], "") is not None:
            log.info("kv-index is back", url=self._url)
            self.up = True

    async def _ask(self, client: ClientSession, token_ids: list[int], scope: str) -> dict[str, int] | None:
        body = msgspec.json.encode(ScoreRequest(model=self._model_name, token_ids=token_ids, cache_salt=scope or None))
        headers = {"Content-Type": "application/json"} | request_id_header()
        try:
            async with (
                asyncio.timeout(DEADLINE_S),
                client.post(f"{self._url}/v1/score", data=body, headers=headers, raise_for_status=True) as response,
            ):
                reply = msgspec.json.decode(await response.read(), type=ScoreReply)
        except (ClientError, TimeoutError, msgspec.DecodeError) as error:
            if self.up:
                log.warning("kv-index is slow or down; routing by load", url=self._url, cause=str(error) or "timeout")
            self.up = False
            return None
        self._block_size = reply.block_size
        return {pod: round(blocks * reply.block_size) for pod, blocks in reply.scores.items()}
