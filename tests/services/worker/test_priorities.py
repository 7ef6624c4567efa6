"""Priorities and shares of time, with a made-up cost and no model."""

import random
from collections import Counter
from contextlib import ExitStack

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.engine.queue_limit import QueueLimit
from draftmesh.services.worker.engine.scheduler import Scheduler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.shared.priority import LOWEST_PRIORITY
from draftmesh.shared.wire import GenerateRequest

# In a mixture of experts, each of the first rows reads further weights. On a GPU, rows are nearly free.
EXPERTS = StepCost({1: 0.013, 2: 0.019, 4: 0.028, 8: 0.04, 16: 0.052, 64: 0.11}, pair_s=1e-7)
GPU = StepCost({1: 0.01, 128: 0.012, 256: 0.02}, pair_s=1e-9)


class Worker:
    def __init__(self, cost=EXPERTS, *, max_running=128, pages=20_000):
        self.cost, self.pool = cost, PagePool(pages)
        self.scheduler = Scheduler(self.pool, max_batch_tokens=384, max_running=max_running, budget=PrefillBudget(cost))
        self.now_s = self.prompts = 0
        self.ended, self.tokens = [], Counter()

    def add(self, length=40, max_tokens=10**4, *, token=None, **fields):
        self.prompts += 1
        prompt = [token or self.prompts] * length
        request = GenerateRequest(prompt_ids=prompt, max_tokens=max_tokens, scope=fields.get("tenant", ""), **fields)
        self.scheduler.waiting.append(sequence := Sequence(request, None, None))
        return sequence

    def step(self):
        chunks = self.scheduler.schedule()
        self.scheduler.charge({})
        rows = sum(chunk.size for chunk in chunks)
        assert 0 < rows <= rows + self.scheduler.spare_rows <= 384
        seconds = self.cost.rows_s(rows) + self.cost.pair_s * sum(each.size * each.sequence.cached for each in chunks)
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.cached += chunk.size
            self.pool.share(sequence)
            if chunk.final:
                sequence.tokens.append(0)
                self.tokens[sequence.request.tenant, sequence.priority] += 1
                if sequence.output_length == sequence.request.max_tokens:
                    self.scheduler.remove(sequence)
                    self.ended.append(sequence)
        self.now_s += seconds
        return seconds

    def run(self, seconds):
        end_s = self.now_s + seconds
        while self.now_s < end_s:
            self.step()

    def seconds_for(self, *arguments, **fields):
        started_s, sequence = self.now_s, self.add(*arguments, **fields)
        while sequence not in self.ended:
            self.step()
        return self.now_s - started_s


def with_batch(length=100, cost=EXPERTS, **fields):
    worker = Worker(cost)
    for _ in range(128):
        worker.add(length, **fields)
    return worker


@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize(
    ("length", "head_start_s"), [(100, 1), (100, 40), (2000, 5)], ids=["prefill", "decode", "long"]
)
def test_a_person_beside_a_batch_takes_less_than_twice_as_long(tenant, length, head_start_s):
    alone_s, worker = Worker().seconds_for(40, 32), with_batch(length, priority=LOWEST_PRIORITY)
    worker.run(head_start_s)
    for _ in range(3):
        running_step_s = worker.step()
        assert running_step_s + worker.seconds_for(40, 32, tenant=tenant) < 2 * alone_s


def test_a_batch_alone_is_as_fast_at_the_lowest_priority():
    seconds = []
    for priority in 0, LOWEST_PRIORITY:
        worker = with_batch(priority=priority, max_tokens=50)
        while len(worker.ended) < 128:
            worker.step()
        seconds.append(worker.now_s)
    assert seconds[1] < 1.03 * seconds[0]


@pytest.mark.parametrize(("priority", "share"), [(0, 1 / 2), (-5, 1 / 2), (3, 8 / 9)])
def test_one_request_has_its_share_of_the_time_beside_many(priority, share):
    worker = with_batch(20, tenant="many", priority=priority)
    worker.run(10)
    before, lengths = worker.tokens["many", priority], {each: len(each.tokens) for each in worker.scheduler.running}
    one = worker.add(tenant="one")
    worker.run(20)
    assert 0.9 * share < one.output_length * EXPERTS.rows_s(1) / 20 < 1.1 * share
    assert worker.tokens["many", priority] - before > 0.7 * (1 - share) * 20 * 64 / EXPERTS.rows_s(64)
    assert all(len(each.tokens) > lengths[each] + 4 for each in worker.scheduler.running if each is not one)


def test_many_priorities_gain_a_tenant_nothing_and_still_batch():
    worker = Worker()
    for priority in range(-60, 60):
        worker.add(20, tenant="many", priority=priority)
    one = worker.add(tenant="one")
    worker.run(30)
    assert one.output_length * EXPERTS.rows_s(1) > 0.45 * 30
    assert worker.tokens.total() - one.output_length > 0.3 * 30 * 64 / EXPERTS.rows_s(64)


def test_a_long_prompt_leaves_another_tenants_stream_half_of_the_time():
    worker = Worker()
    stream, long = worker.add(tenant="a"), worker.add(30_000, tenant="b")
    worker.run(20)
    assert stream.output_length * EXPERTS.rows_s(1) > 0.45 * 20
    assert long.cached > 0.3 * 20 * 64 / EXPERTS.rows_s(64)


def test_tenants_with_a_few_requests_each_batch_as_one_tenant_would():
    def steps(tenants):
        worker, rng, seconds = Worker(), random.Random(1), []
        for _ in range(300):
            active = Counter(each.request.group[0] for each in (*worker.scheduler.running, *worker.scheduler.waiting))
            for client, count in zip("abc", (1, 3, 8), strict=True):
                if active[client] < count:
                    fields = {"tenant": client * tenants, "group": f"{client}{worker.prompts}"}
                    worker.add(rng.randint(10, 300), rng.randint(5, 60), **fields)
            seconds.append(worker.step())
        return worker.tokens.total() / sum(seconds)

    assert steps(tenants=True) == pytest.approx(steps(tenants=False), rel=0.01)


def test_background_rows_ride_along_where_they_cost_little():
    worker = with_batch(20, GPU, priority=1)
    worker.run(1)
    before, person = worker.tokens["", 1], worker.add()
    worker.run(5)
    assert person.output_length * GPU.rows_s(1) > 0.85 * 5
    assert worker.tokens["", 1] - before > 0.4 * 127 * person.output_length


def test_a_prompt_and_hundreds_of_streams_that_yield_to_it_fit_into_one_step():
    worker = Worker(GPU, max_running=384)
    for _ in range(300):
        worker.add(2, priority=1)
    worker.run(0.2)
    before = worker.tokens["", 1]
    for _ in range(20):
        worker.seconds_for(500, 1)  # Every step checks its number of rows.
    assert worker.tokens["", 1] > before


def test_background_requests_that_come_one_at_a_time_still_yield():
    worker = Worker()
    person = worker.add()
    while worker.now_s < 20:
        worker.seconds_for(50, 1, priority=1)
        worker.step()
    assert person.output_length * EXPERTS.rows_s(1) > 0.8 * worker.now_s


def test_priority_orders_a_tenants_queue_and_lifts_it_above_no_other():
    worker = Worker(max_running=1)
    for priority in 5, LOWEST_PRIORITY, 0, -3, 2, -7:
        worker.add(5, 2, tenant="a", priority=priority)
    worker.add(5, 2, tenant="b")
    worker.scheduler.waiting.rotate()
    worker.add(5, 2, tenant="b", priority=9)
    while len(worker.ended) < 8:
        worker.step()
    order = [(each.request.tenant, each.priority) for each in worker.ended]
    assert [priority for tenant, priority in order if tenant == "a"] == [-7, -3, 0, 2, 5, LOWEST_PRIORITY]
    assert order[0] == ("b", 0)
    assert all(priority > 0 for _, priority in order[4:])


@pytest.mark.parametrize("limits", [{"max_running": 3}, {"pages": 17}])
def test_the_lowest_gives_up_its_place_and_keeps_its_cached_pages(limits):
    worker = Worker(**limits)
    lowest, _, _ = (worker.add(60, priority=priority) for priority in (9, 1, 2))
    for _ in range(4):
        worker.step()
    worker.seconds_for(40, 1, tenant="other")
    assert list(worker.scheduler.waiting) == [lowest]
    if "max_running" in limits:
        assert next(chunk.size for chunk in worker.scheduler.schedule() if chunk.sequence is lowest) <= 16


def test_background_work_loses_its_pages_before_a_newer_request():
    worker = Worker(pages=12)
    background = worker.add(40, priority=1)
    worker.step()
    person = worker.add(40, 130)
    while person not in worker.ended:
        worker.step()
        assert background in worker.scheduler.waiting or not worker.scheduler.preemptions


def test_a_person_does_not_wait_for_background_work_to_read_their_common_prompt():
    worker = Worker()
    for _ in range(20):
        worker.add(500, priority=1)
    worker.add(500, priority=1, token=999)
    worker.step()
    assert worker.seconds_for(500, 1, token=999) < 1.5 * Worker().seconds_for(500, 1)


@pytest.mark.parametrize(("busy", "low"), [(0, LOWEST_PRIORITY), (-2, -1), (1, 2)])
@pytest.mark.parametrize("max_running", [1, 16])
def test_a_low_priority_ends_although_better_ones_never_stop_coming(busy, low, max_running):
    worker = Worker(max_running=max_running)
    starved = worker.add(100, 3, priority=low)
    while starved not in worker.ended:
        while len(worker.scheduler.waiting) < 20:
            worker.add(200, 2, priority=busy)
        worker.step()
        assert worker.now_s < 120
    assert len(worker.ended) > 10


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_ends_and_returns_its_pages(seed):
    rng = random.Random(seed)
    worker = Worker(max_running=rng.choice([2, 12, 40]), pages=rng.choice([50, 300]))
    while worker.prompts < 150 or len(worker.ended) < worker.prompts:
        while worker.prompts < 150 and (rng.random() < 0.4 or len(worker.ended) == worker.prompts):
            fields = {"tenant": rng.choice("abc"), "priority": rng.choice([-9, -1, 0, 0, 1, 4, LOWEST_PRIORITY])}
            token, group = rng.choice([None, 7000]), rng.choice(["", "g"])
            worker.add(rng.choice([1, 30, 600]), rng.randint(1, 40), token=token, group=group, **fields)
        worker.step()
        assert worker.now_s < 1000
    assert worker.pool.available == worker.pool.total


@pytest.mark.parametrize(("filler", "taken"), [(("a", 1), ["a", "b"]), (("a", 0), ["b"]), (("a", -1), ["b"])])
def test_a_full_queue_has_room_for_those_who_did_not_fill_it(filler, taken):
    limit = QueueLimit(8)

    def takes(stack, tenant, priority):
        try:
            stack.enter_context(limit.holding(tenant, priority))
        except DraftmeshError as refusal:
            return refusal.status != 429
        return True

    with ExitStack() as stack:
        assert sum(takes(stack, *filler) for _ in range(20)) == 8
        assert not takes(stack, "b", 1)
        assert [tenant for tenant in "ab" if takes(stack, tenant, 0)] == taken
        for tenant in range(100):
            takes(stack, str(tenant), 0)
        assert limit.total == 12
    assert (limit.total, limit.background) == (0, 0)
