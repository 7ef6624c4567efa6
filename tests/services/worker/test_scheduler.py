"""What the scheduler decides, with a made-up cost and no model."""

from collections import Counter

import pytest

from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.engine.scheduler import Scheduler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.shared.wire import GenerateRequest

COST = StepCost({1: 0.02, 4: 0.02, 64: 0.256}, pair_s=2e-6)


class Simulation:
    """`slowness` is how much longer prompt rows really take than `COST` says."""

    def __init__(self, max_running=128, slowness=1.0):
        self.pool, self.budget, self.slowness = PagePool(4000), PrefillBudget(COST), slowness
        self.scheduler = Scheduler(self.pool, max_batch_tokens=384, max_running=max_running, budget=self.budget)
        self.prompts = self.prefilled = 0

    def add(self, length, *, token=None, max_tokens=10**4, **fields):
        self.prompts += 1
        prompt = [self.prompts if token is None else token] * length
        sequence = Sequence(GenerateRequest(prompt_ids=prompt, max_tokens=max_tokens, **fields), None, None)
        self.scheduler.waiting.append(sequence)
        return sequence

    def step(self):
        """Runs one step, and returns the seconds that it would take."""
        chunks = self.scheduler.schedule()
        self.scheduler.charge({})
        decoding = [len(chunk.sequence.tokens) for chunk in chunks if chunk.sequence.is_decoding]
        seconds = COST.rows_s(len(decoding)) + COST.reading_s(sum(decoding)) if decoding else 0
        for chunk in chunks:
            sequence = chunk.sequence
            if not sequence.is_decoding:
                seconds += self.slowness * chunk.size * (0.004 + sequence.cached * COST.pair_s)
                self.prefilled += chunk.size
            sequence.cached += chunk.size
            self.pool.share(sequence)
            if chunk.final:
                sequence.tokens.append(0)
                if sequence.output_length == sequence.request.max_tokens:
                    self.scheduler.remove(sequence)
        self.budget.observe(decoding, self.scheduler.planned_prefill_s, seconds)
        return seconds

    def steps_until_output(self, sequence):
        return [self.step() for _ in iter(lambda: sequence.output_length > 0, True)]

    def running(self, field):
        return Counter(getattr(sequence.request, field) for sequence in self.scheduler.running)


@pytest.mark.parametrize("slowness", [0.3, 1, 3])
def test_a_long_prompt_widens_a_streams_gaps_by_a_bounded_factor(slowness):
    simulation = Simulation(slowness=slowness)
    stream = simulation.add(20)
    simulation.steps_until_output(stream)
    steps = simulation.steps_until_output(simulation.add(7000))
    assert stream.output_length == 1 + len(steps)
    usual_s = COST.rows_s(1) + COST.reading_s(len(stream.tokens))
    assert max(steps[10:]) < 7 * usual_s
    assert sum(steps) / len(steps) > 3 * usual_s


def test_a_short_request_passes_a_long_prompt_and_cannot_starve_it():
    simulation = Simulation()
    long = simulation.add(7000)
    simulation.step()
    assert len(simulation.steps_until_output(simulation.add(10, max_tokens=1))) <= 2
    for _ in range(400):
        simulation.add(200, max_tokens=1)
        simulation.step()
    assert long.output_length


def test_requests_and_tenants_share_the_slots():
    simulation = Simulation(max_running=12)
    for _ in range(30):
        simulation.add(20, token=0, group="many")
    for _ in range(3):
        simulation.step()
    assert simulation.running("group") == {"many": 12}
    assert len(simulation.steps_until_output(simulation.add(5, group="one"))) <= 2
    for _ in range(30):
        simulation.add(5, group="more")
    simulation.step()
    assert sorted(simulation.running("group").values()) == [1, 5, 6]
    for _ in range(30):
        simulation.add(5, tenant="acme")
    simulation.step()
    assert simulation.running("tenant") == {"": 6, "acme": 6}
    preemptions = simulation.scheduler.preemptions
    for _ in range(5):
        simulation.step()
    assert simulation.scheduler.preemptions == preemptions


def test_with_one_slot_requests_take_turns():
    simulation = Simulation(max_running=1)
    for _ in range(100):
        simulation.add(5, group="many", max_tokens=10)
    simulation.step()
    assert len(simulation.steps_until_output(simulation.add(5))) <= 2 * 10


def test_a_shared_prompt_is_prefilled_once_and_its_waiters_hold_up_nobody():
    simulation = Simulation()
    samples = [simulation.add(1000, token=0, group="many") for _ in range(8)]
    assert len(simulation.steps_until_output(simulation.add(10))) <= 2
    simulation.steps_until_output(samples[-1])
    assert 1000 < simulation.prefilled <= 10 + 1000 + 7 * (1000 % 16)


def test_a_short_prompt_does_not_wait_for_a_long_one_that_starts_alike():
    simulation = Simulation()
    simulation.add(7000)
    simulation.step()
    simulation.add(7500, token=0)
    assert len(simulation.steps_until_output(simulation.add(40, token=0))) <= 6
