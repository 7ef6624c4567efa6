"""What a batch costs a person, and what yielding costs the batch: python -m benchmarks.priority WORKLOADS MODEL

The batch is `draftmesh batch --url`. The person is another tenant, who asks at random moments for 32 tokens. One batch
has long prompts and short answers, and the other is decoding 128 answers. With `--priority 0`, a batch is any tenant
with 128 requests. Its steps are then as large as they can be when it is alone, which makes that the baseline.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Literal

import cyclopts
from aiohttp import ClientSession
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.mesh import running_mesh
from benchmarks.workloads import spec_bench

KEYS = {"person": "p" * 32, "batch": "b" * 32}
IN_FLIGHT = 128


def chat(prompt: str, tokens: int) -> dict[str, object]:
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


class Bench:
    def __init__(self, client: ClientSession, url: str, folder: Path, questions: Iterator[str]) -> None:
        self._client, self._url, self._folder, self._questions = client, url, folder, questions
        self._random = random.Random(0)

    async def person_s(self, samples: int, pause_s: float) -> list[float]:
        times_s = []
        for question in islice(self._questions, samples):
            await asyncio.sleep(pause_s * self._random.uniform(0.5, 1.5))
            started_s = time.perf_counter()
            async with self._client.post("/v1/chat/completions", json=chat(question, 32)) as response:
                await response.read()
            times_s.append(time.perf_counter() - started_s)
        return times_s

    async def metric(self, name: str) -> float:
        async with self._client.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return sum(sample.value for each in families for sample in each.samples if sample.name == f"draftmesh_{name}")

    async def until(self, name: str, least: float, most: float = float("inf")) -> None:
        while not least <= await self.metric(name) <= most:  # noqa: ASYNC110 - the state is another process's
            await asyncio.sleep(0.25)

    @asynccontextmanager
    async def batch(self, prompts: list[str], tokens: int, *flags: str) -> AsyncIterator[asyncio.subprocess.Process]:
        """Enters once the requests are in flight. Each run has its own salt, so it gains nothing from earlier ones."""
        salt = f"{self._random.getrandbits(64):x}"
        bodies = (chat(prompt, tokens) | {"cache_salt": salt} for prompt in prompts)
        rows = ({"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n, body in enumerate(bodies))
        (requests := self._folder / f"{salt}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        flags += "-o", f"{requests}.out", "--url", self._url, "--api-key", KEYS["batch"]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "draftmesh", "batch", requests, *flags, stdout=-1, stderr=-1
        )
        try:
            async with asyncio.timeout(60):
                await self.until("http_requests_open", min(IN_FLIGHT, len(prompts)) // 2)
            yield process
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        await self.until("num_requests_running", 0, 0)

    async def rate(self, prompts: list[str], tokens: int, *flags: str) -> float:
        """Returns the tokens per second that the command reports."""
        async with self.batch(prompts, tokens, *flags) as process:
            summary, _ = await process.communicate()
        assert b" 0 failed" in summary, summary
        return float(summary.split()[-2].replace(b",", b""))


async def main(
    workloads: Path,
    model: str,
    *,
    parts: tuple[Literal["person", "no-priority", "rate"], ...] = ("person", "no-priority", "rate"),
    samples: int = 10,
    rounds: int = 2,
) -> None:
    short = spec_bench(workloads, ["qa", "translation", "math_reasoning"])
    long = spec_bench(workloads, ["summarization", "rag"])
    lines = (workloads / "chat/requests.jsonl").read_text().splitlines()
    chats = sorted((json.loads(line)["prompt"] for line in lines), key=len)
    # A person's questions are short, since a long one would hide the wait for the batch's running step.
    questions, short = cycle(chats[:60]), list(islice(cycle(short + chats[60:]), IN_FLIGHT))
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys")).write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        with running_mesh(model, "--api-keys-file", str(keys)) as mesh:
            headers = {"Authorization": f"Bearer {KEYS['person']}"}
            async with ClientSession(mesh.url, headers=headers, raise_for_status=True) as client:
                bench = Bench(client, mesh.url, Path(folder), questions)
                alone_s = statistics.median((await bench.person_s(6, 0))[1:])
                print(f"32 tokens alone: {alone_s:.2f} s")

                async def report(name: str) -> None:
                    ratios = [seconds / alone_s for seconds in await bench.person_s(samples, 0.6)]
                    print(f"{name}: {statistics.median(ratios):.2f}x in the median, {max(ratios):.2f}x at worst")

                for part, flags in ("person", ()), ("no-priority", ("--priority", "0")):
                    if part in parts:
                        async with bench.batch(list(islice(cycle(long), 2 * IN_FLIGHT)), 8, *flags):
                            await report(f"{part}, while the batch prefills")
                        started = await bench.metric("time_to_first_token_seconds_count")
                        async with bench.batch(short, 2000, *flags):
                            await bench.until("time_to_first_token_seconds_count", started + IN_FLIGHT)
                            await report(f"{part}, while the batch decodes")
                for turn in range(rounds * ("rate" in parts)):
                    order = [(), ("--priority", "0")][:: -1 if turn % 2 else 1]
                    rates = {flags: await bench.rate(short, 32, *flags) for flags in order}
                    lowest, usual = rates[()], rates["--priority", "0"]
                    print(f"The batch alone: {lowest:.0f} tokens/s, {lowest / usual:.3f}x its rate at priority 0")


if __name__ == "__main__":
    cyclopts.run(main)
