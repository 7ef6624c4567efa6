"""Disturbed event streams, over real sockets: the next good event is applied, and stale blocks go."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgpack
import pytest

from draftmesh.services.kv_index import stream
from draftmesh.shared import kv_transport
from tests.harness.kv_engine import KvEngine, removed, stored
from tests.harness.processes import Service, free_port, until, until_healthy

OLD, NEW = range(4), range(100, 104)
HELD = {"a:1": 1}


@pytest.fixture(params=["connect", "bind"])
def central(request):
    return f"tcp://127.0.0.1:{free_port()}" if request.param == "bind" else None


@pytest.fixture
def following(kv_index, central):
    """An engine, and an index that holds its block OLD."""

    @asynccontextmanager
    async def start(*, replay, old_frames=False, **settings):
        async with KvEngine(central=central, old_frames=old_frames) as engine:
            if central:
                index = await kv_index(bind=(central,), replay_port=engine.replay_port if replay else None, **settings)
            else:
                index = await kv_index(engine.endpoint + f",replay={engine.replay}" * replay, **settings)
            await engine.subscribed()
            await engine.publish(stored([1], OLD))
            await index.comes_to(OLD, HELD)
            yield engine, index

    return start


@pytest.mark.parametrize("old_frames", [False, True])
async def test_a_lossy_replay_fills_a_gap_in_order(following, old_frames):
    async with following(replay=True, old_frames=old_frames) as (engine, index):
        engine.lossy = True
        for page in range(1, 12):
            await engine.publish(stored([page + 1], range(4 * page, 4 * page + 4), page), lost=page < 9)
        await index.comes_to(range(48), {"a:1": 12})
        assert await index.metric("batches_total") == 12
        assert await index.metric("unfilled_gaps_total") == 0


@pytest.mark.parametrize("replay", ["none", "too short", "silent"])
async def test_a_gap_that_stays_open_clears_the_source(following, replay):
    async with following(replay=replay != "none") as (engine, index):
        await engine.publish(removed(1), lost=True)
        engine.kept.clear()
        if replay == "silent":
            engine.stop_replay()
        await engine.publish(stored([2], NEW))
        await index.comes_to(NEW, HELD)
        assert await index.scores(OLD) == {}
        assert await index.metric("unfilled_gaps_total") == 1


async def test_an_overflowing_backlog_is_fetched_again(following, monkeypatch):
    monkeypatch.setattr(stream, "_MAX_BACKLOG_BYTES", 1000)
    async with following(replay=True) as (engine, index):
        for page in range(1, 200):
            await engine.publish(stored([page + 1], range(4 * page, 4 * page + 4), page), lost=page == 1)
        await index.comes_to(range(800), {"a:1": 200})
        assert await index.metric("batches_total") == 200


async def test_a_number_that_goes_back_is_a_restart(following):
    async with following(replay=False) as (engine, index):
        engine.number = 0
        await engine.publish(stored([2], NEW))
        await index.comes_to(NEW, HELD)
        assert await index.scores(OLD) == {}
        assert await index.metric("restarts_total") == 1


@pytest.mark.parametrize("replay", [False, True])
async def test_a_restart_shows_although_the_numbers_run_on(following, central, replay):
    async with following(replay=replay) as (first, index):
        pass
    async with KvEngine(central=central, port=first.port, replay_port=first.replay_port) as second:
        await second.publish(lost=True)
        await second.subscribed()
        await second.publish(stored([2], NEW))
        await index.comes_to(NEW, HELD)
        assert await index.scores(OLD) == {}


async def test_a_vanished_pod_is_forgotten(following):
    async with following(replay=True) as (_, index):
        pass
    await index.comes_to(OLD, {})
    assert await index.metric("sources") == 0


@pytest.mark.parametrize("replay", [False, True])
async def test_the_stream_goes_on_after_an_oversize_frame(following, replay):
    async with following(replay=replay, max_frame_bytes=4096) as (engine, index):
        await engine.publish(removed(*range(10_000)))
        await engine.subscribed()
        await engine.publish(stored([2], NEW))
        await index.comes_to(NEW, HELD)
        assert await index.scores(OLD) == {}
        assert await index.metric("disconnects_total") == 1


async def test_garbage_is_counted_and_costs_nothing_else(following):
    async with following(replay=False) as (engine, index):
        for frames in ([b"x"], [engine.topic, b"1", b""], [engine.topic, b"\xff" * 8, b""], [b"x"] * 200):
            await engine.socket.send_multipart(frames)
        await engine.publish(payload=b"\x91" * 100_000)
        await engine.publish(payload=msgpack.packb({}))
        await engine.publish(7, stored([2], NEW))
        await index.comes_to(NEW, HELD)
        assert await index.scores(OLD) == HELD
        kinds = ("bad_frames", "bad_msgpack", "bad_batch", "bad_event")
        assert [await index.metric("errors_total", kind=kind) for kind in kinds] == [4, 1, 1, 1]


async def test_lag_stays_finite_whatever_the_timestamps(following):
    async with following(replay=False) as (engine, index):
        for ts in (0, float("nan"), float("inf"), float("-inf")):
            await engine.publish(payload=msgpack.packb([ts, []]))
        await engine.publish(stored([2], NEW))
        await index.comes_to(NEW, HELD)
        assert await index.metric("lag_seconds_count") == 6
        assert await index.metric("lag_seconds_bucket", le="60.0") == 4
        assert 7200 <= await index.metric("lag_seconds_sum") < 7320


class Relay:
    """A network between two ports, which can freeze without closing anything."""

    def __init__(self, port):
        self.open, self._port, self._writers = asyncio.Event(), port, []
        self.open.set()

    @asynccontextmanager
    async def running(self):
        async with await asyncio.start_server(self._join, "127.0.0.1") as server:
            yield f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self.open.set()
            self.cut()

    def cut(self):
        while self._writers:
            self._writers.pop().close()

    async def _join(self, near_reader, near):
        far_reader, far = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [near, far]
        await asyncio.gather(self._copy(near_reader, far), self._copy(far_reader, near))

    async def _copy(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await self.open.wait()
                writer.write(data)
        writer.close()


async def test_a_frozen_pod_is_forgotten_and_then_refilled(kv_index, monkeypatch):
    monkeypatch.setattr(kv_transport, "_PING_MS", 100)
    monkeypatch.setattr(kv_transport, "_PING_TIMEOUT_MS", 500)
    async with KvEngine() as engine, (relay := Relay(engine.port)).running() as endpoint:
        await engine.publish(stored([1], OLD))
        index = await kv_index(f"{endpoint},replay={engine.replay}")
        await index.comes_to(OLD, HELD)
        relay.open.clear()
        await index.comes_to(OLD, {})
        relay.open.set()
        await index.comes_to(OLD, HELD)


async def test_a_cut_connection_loses_nothing_that_replay_no_longer_has(kv_index):
    async with KvEngine() as engine, (relay := Relay(engine.port)).running() as endpoint:
        await engine.publish(stored([1], OLD))
        await engine.publish()
        index = await kv_index(f"{endpoint},replay={engine.replay}")
        await index.comes_to(OLD, HELD)
        await engine.publish(stored([2], NEW), lost=True)
        del engine.kept[0]
        relay.cut()
        await index.comes_to(NEW, HELD)
        assert await index.scores(OLD) == HELD


@pytest.mark.parametrize(("old_frames", "names"), [(False, ""), (True, ",pod=a:1,model=m")])
async def test_a_new_index_fills_from_an_idle_pod(kv_index, old_frames, names):
    async with KvEngine(old_frames=old_frames) as engine:
        await engine.publish(stored([1], OLD), stored([2], NEW))
        await engine.publish(removed(1))
        index = await kv_index(f"{engine.endpoint},replay={engine.replay}{names}")
        await index.comes_to(NEW, HELD)
        await index.comes_to(OLD, {})


async def test_ranks_are_sources_of_their_own_and_can_count_duplicates(kv_index, central):
    port = free_port()
    async with AsyncExitStack() as stack:
        ranks = [await stack.enter_async_context(KvEngine(central=central, rank=r, port=port + r)) for r in (0, 1)]
        if central:
            index = await kv_index(bind=(central,), count_duplicates=True)
        else:
            index = await kv_index(f"{ranks[0].endpoint},ranks=2,duplicates=count")
        for rank in ranks:
            await rank.subscribed()
        await ranks[0].publish(stored([1], OLD), stored([1], OLD), removed(1))
        await index.comes_to(OLD, HELD)
        await ranks[1].publish({"type": "AllBlocksCleared"}, stored([1], NEW))
        await index.comes_to(NEW, HELD)
        assert await index.scores(OLD) == HELD


async def test_http_answers_in_the_middle_of_a_flood_and_no_token_is_logged(tmp_path):
    secret, count = 987654321, 20_000
    # Each batch is slow to index, so that the sender stays ahead.
    payload = msgpack.packb([0, [stored(list(range(200)), [secret] * 200, page=1), {"type": "AllBlocksCleared"}]])
    async with KvEngine() as engine:
        with Service(tmp_path, "kv-index", "--connect", engine.endpoint) as service:
            await until_healthy(service)
            await engine.subscribed()
            service.freeze()
            await engine.publish(payload=payload[:-1])
            for _ in range(count):
                await engine.publish(payload=payload)
            service.thaw()
            seen = set()

            async def drained():
                seen.add(await service.metric("draftmesh_kv_batches_total"))
                return count in seen

            await until(drained, "the flood to pass")
            assert len(seen - {0, count}) >= 2
            assert str(secret) not in service.log()
