"""The seconds that `stats` says drafts saved, against the clock: python -m benchmarks.savings REQUESTS

One mesh drafts and another does not, and they take turns on the same prompts. They are two, because plain steps would
teach the drafting worker a cost that it does not learn in service.
"""

import asyncio
import secrets
from pathlib import Path
from typing import Annotated

import cyclopts
import msgspec

from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.client.http import request
from draftmesh.client.measure import Target, connect, measure
from draftmesh.shared.tally import Stats
from draftmesh.simulator.request_log import read_prompts


async def estimated_s(target: Target) -> float:
    async with request(target.client, "GET", f"{target.url}/v1/stats") as response:
        return msgspec.json.decode(await response.read(), type=Stats).saved_seconds


async def compare(on_url: str, off_url: str, prompts: list[str], clients: int, max_tokens: int) -> None:
    fields = {"max_tokens": max_tokens, "temperature": 0, "cache_salt": secrets.token_hex(8)}
    async with connect(on_url, **fields) as on, connect(off_url, speculation=False, **fields) as off:
        targets = {"on": on, "off": off}
        await measure(targets, [])
        before_s = await estimated_s(on)
        runs = await measure(targets, prompts, clients, fresh=False)
        estimate_s, on_s, off_s = await estimated_s(on) - before_s, runs["on"].wall_s, runs["off"].wall_s
    print(
        f"{clients} in flight, {runs['on'].summary().tokens_per_step:.2f} tokens a step: {off_s:.2f} s without drafts, "
        f"{on_s:.2f} s with them. Saved: {off_s - on_s:.2f} s. Estimated: {estimate_s:.2f} s."
    )


def main(
    requests: Path,
    *,
    model: str = SMOLLM,
    prompts: int = 32,
    max_tokens: int = 96,
    clients: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (1, 4, 16),
) -> None:
    """REQUESTS has a `prompt` in each row. The DRAFTMESH_* variables of `up` apply to both meshes."""
    with running_mesh(model) as on, running_mesh(model) as off:
        for count in clients:
            asyncio.run(compare(on.url, off.url, read_prompts(requests)[:prompts], count, max_tokens))


if __name__ == "__main__":
    cyclopts.run(main)
