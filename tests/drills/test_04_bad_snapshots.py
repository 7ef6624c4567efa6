"""A snapshot is damaged in Redis, or is another tokenizer's. Workers refuse it, and the old one serves."""

import pytest
from tokenizers import Tokenizer, models

from tests.harness.calls import answer, listed
from tests.harness.processes import until
from tests.harness.store_drills import NAME, NEW, OLD

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
async def reported(drill):
    """A worker's metrics describe a version up to one poll after it is loaded."""
    tokens = (await listed(drill.gateway))[NAME]["tokens"]
    for worker in drill.workers:
        await worker.until_metric("draftmesh_worker_corpus_tokens", tokens, version=drill.old_version)


async def refused(drill, version, cause):
    def complaints(worker):
        return [line for line in worker.log().splitlines() if version in line and "corpus refused" in line]

    for worker in drill.workers:
        (complaint,) = await until(lambda worker=worker: complaints(worker), "the refusal")
        assert cause in complaint
        assert await worker.metric("draftmesh_worker_corpus_tokens", version=drill.old_version) > 0
    await drill.serves(drill.old_version, OLD)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda chunk: None, "is missing"),
        (lambda chunk: chunk[:-1], "is damaged"),
        (lambda chunk: bytes([chunk[0] ^ 1]) + chunk[1:], "is damaged"),
    ],
    ids=["deleted", "cut", "flipped"],
)
async def test_a_damaged_chunk(drill, damage, cause):
    greedy, redis = await answer(drill.gateway, temperature=0), drill.redis.client
    for worker in drill.workers:  # So that none has copied it yet.
        worker.freeze()
    version = await drill.publish(NEW)
    (key,) = redis.keys(f"*:snapshot:{version}")
    if chunk := damage(redis.hget(key, 1)):
        redis.hset(key, 1, chunk)
    else:
        redis.hdel(key, 1)
    await drill.heal()
    await refused(drill, version, cause)
    assert (await listed(drill.gateway))[NAME]["damaged"]
    assert await answer(drill.gateway, temperature=0) == greedy


async def test_another_tokenizers_snapshot(drill, tmp_path):
    greedy = await answer(drill.gateway, temperature=0)
    Tokenizer(models.BPE({"a": 0, "b": 1}, [])).save(str(tmp_path / "tokenizer.json"))
    await refused(drill, await drill.publish(NEW, model=str(tmp_path)), "another tokenizer")
    assert await answer(drill.gateway, temperature=0) == greedy
