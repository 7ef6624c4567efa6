"""Restarts and a failing disk under a real worker with --cache-dir. None of it may change an answer."""

import asyncio
import json
import os
import random
import resource
import shutil
import string
import time

import pytest
import pytest_asyncio

from draftmesh.shared.prefix_folder import PrefixFolder
from tests.harness.calls import call, complete
from tests.harness.cluster import MODEL_NAME
from tests.harness.processes import run_command, until

METRIC = "draftmesh_worker_disk_cache_"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return PrefixFolder(str(tmp_path_factory.mktemp("cache")))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(start_module_cluster, folder):
    return await start_module_cluster(kv_index=True, worker_flags=["--cache-dir", folder.root.parent])


def text(seed, length=700):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


async def ask(cluster, prompt, **fields):
    reply = await complete(cluster.gateway, prompt=prompt, max_tokens=4, logprobs=2, **fields)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


async def until_pages(folder, count):
    await until(lambda: sum(usage.pages for usage in folder.usage()) == count, f"{count} pages on disk")


async def until_score(cluster, prompt, score):
    tokens = (await call(cluster.gateway, "POST", "/tokenize", json={"prompt": prompt}))["tokens"]

    async def scored():
        reply = await call(cluster.kv_index, "POST", "/v1/score", json={"model": MODEL_NAME, "token_ids": tokens})
        return sum(reply["scores"].values()) == score

    await until(scored, f"a score of {score}")


async def test_a_full_or_unwritable_disk_costs_only_time(cluster, folder):
    [worker], unlimited = cluster.workers, resource.RLIM_INFINITY
    _, expected = await ask(cluster, text(0), cache_salt="never stored")
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (8192, unlimited))  # A page's file ends in its middle.
    assert await ask(cluster, text(0)) == (0, expected)
    await worker.until_metric(METRIC + "failures_total", 1, kind="write")
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert (folder.usage(), folder.size_bytes(), (folder.root / "writing").exists()) == ([], 0, False)
    assert "cannot write to --cache-dir" in worker.log()

    shutil.rmtree(folder.root)
    folder.root.touch()
    assert await ask(cluster, text(0)) == (688, expected)
    await worker.until_metric(METRIC + "failures_total", 2, kind="write")
    folder.root.unlink()
    await ask(cluster, text(0))
    await until_pages(folder, 43)


async def test_a_restarted_worker_announces_and_reads_what_it_finds(cluster, folder):
    [worker] = cluster.workers
    await call(cluster.gateway, "POST", "/flush_cache")
    assert folder.usage() == []
    _, expected = await ask(cluster, text(1))
    assert worker.stop() == 0
    await worker.restart()
    await cluster.ready()
    await until_score(cluster, text(1), 43 * 0.5)
    assert await ask(cluster, text(1)) == (688, expected)
    assert await worker.metric(METRIC + "restored_tokens_total") == 688

    shown = await run_command("cache", "--cache-dir", folder.root.parent, "--json")
    assert [(row["model"], row["tokens"]) for row in json.loads(shown.stdout)] == [(MODEL_NAME, 688)]
    assert (await run_command("cache", "clear", "--cache-dir", folder.root.parent)).stdout == "Erased 704.5 kB.\n"
    assert folder.usage() == []
    await call(cluster.gateway, "POST", "/flush_cache")
    await until_score(cluster, text(1), 0)
    assert await ask(cluster, text(1)) == (0, expected)


def freezes_in_mid_write(worker, folder, done):
    """Leaves the worker frozen if it is caught with a file half written, after some that are whole."""
    while not done():
        if (folder.root / "writing").exists() and folder.size_bytes() > 200_000:
            worker.freeze()
            os.waitpid(worker.process.pid, os.WUNTRACED)
            if (folder.root / "writing").exists():
                return True
            worker.thaw()
        time.sleep(0.0001)
    return False


async def test_a_kill_in_mid_write_and_a_damaged_file_cost_only_time(cluster, folder):
    [worker], prompt = cluster.workers, text(2, 3000)
    _, expected = await ask(cluster, prompt, cache_salt="never stored")

    async def is_caught():
        await call(cluster.gateway, "POST", "/flush_cache")
        asking = asyncio.create_task(ask(cluster, prompt))

        def is_written():
            return asking.done() and (asking.exception() or any(folder.root.glob(f"*/{len(prompt) // 16}-*.page")))

        caught = await asyncio.to_thread(freezes_in_mid_write, worker, folder, is_written)
        asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)
        return caught

    await until(is_caught, "a write to interrupt")
    worker.kill()
    [damaged] = folder.root.glob("*/10-*.page")
    os.truncate(damaged, 6000)
    await worker.restart()
    await until(lambda: not (folder.root / "writing").exists(), "the half-written file to go")
    await cluster.ready()
    assert await ask(cluster, prompt) == (9 * 16, expected)
    assert await worker.metric(METRIC + "failures_total", kind="damaged") == 1
    await until_pages(folder, 187)
    await until(lambda: folder.size_bytes() == folder.usage()[0].size_bytes, "the ledger to be right")
