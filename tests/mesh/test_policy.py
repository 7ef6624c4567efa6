"""The residency policy, by example and in a seeded simulation of clients, loads and crashes."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from draftmesh.mesh.policy import RETRY_EVICTION_S, Policy, Slot


def policy_of(capacity, *, firm_pins=True, idle_unload_s=300, **sizes):
    policy = Policy(firm_pins=firm_pins)
    policy.capacity["memory"] = capacity
    policy.slots |= {name: Slot(Counter(memory=size), idle_unload_s) for name, size in sizes.items()}
    return policy


def use(policy, model, now_s, keep_alive_s=None, *, hold=False):
    """One request, with loads and unloads that take no time. Returns the models that it evicted."""
    policy.acquire(ticket := (model, now_s), model, keep_alive_s)
    evicted = []
    while ticket not in (decisions := policy.decide(now_s)).grant:
        assert decisions.load or decisions.unload
        evicted += decisions.unload
        for name in decisions.unload:
            policy.unloaded(name)
        for name in decisions.load:
            policy.loaded(name, now_s)
    if not hold:
        policy.release(ticket, now_s)
    return evicted


def test_the_least_recently_used_model_goes_and_no_other():
    policy = policy_of(10, a=4, b=4, c=4, small=1)
    assert [use(policy, name, now_s) for now_s, name in enumerate(["small", "a", "b", "a"])] == [[]] * 4
    assert use(policy, "c", 5) == ["b"]  # The small model is older, but its going would not help.


def test_an_idle_model_goes_before_a_busy_one():
    policy = policy_of(2, a=1, b=1, c=1)
    use(policy, "a", 0, hold=True)
    use(policy, "b", 1)
    assert use(policy, "c", 2) == ["b"]


def test_a_busy_model_drains_and_then_waits_its_turn():
    policy = policy_of(1, a=1, b=1)
    use(policy, "a", 0, hold=True)
    policy.acquire("for b", "b")
    policy.acquire("for a", "a")
    decisions = policy.decide(1)
    assert (decisions.grant, decisions.unload) == ([], {})
    policy.release(("a", 0), 2)
    assert policy.decide(2).unload == {"a": "b"}
    policy.unloaded("a")
    assert policy.decide(3).load == ["b"]


def test_a_draining_model_serves_again_when_the_waiting_client_leaves():
    policy = policy_of(1, a=1, b=1)
    use(policy, "a", 0, hold=True)
    policy.acquire("for b", "b")
    policy.acquire("for a", "a")
    assert not policy.decide(1).grant
    policy.release("for b", 2)
    assert policy.decide(2).grant == ["for a"]


def test_requests_that_alternate_between_two_models_share_two_loads():
    policy = policy_of(1, a=1, b=1)
    for ticket, name in enumerate("ababab"):
        policy.acquire(ticket, name)
    assert policy.decide(0).load == ["a"]
    policy.loaded("a", 1)
    assert policy.decide(1).grant == [0, 2, 4]


@pytest.mark.parametrize(("keep_alive_s", "expiry_s"), [(None, 310), (0, 10), (7, 17), (-1, float("inf"))])
def test_idle_time_counts_from_the_end_of_the_last_request(keep_alive_s, expiry_s):
    policy = policy_of(1, a=1)
    use(policy, "a", 0, keep_alive_s, hold=True)
    assert not policy.decide(10).unload
    policy.release(("a", 0), 10)
    assert policy.next_expiry_s() == expiry_s
    assert not policy.decide(min(expiry_s, 1e9) - 0.1).unload
    policy.expire("a")
    assert policy.decide(10).unload == {"a": None}
    policy.unloaded("a")
    use(policy, "a", 20)
    assert policy.next_expiry_s() == 320


def test_a_firm_pin_refuses_what_it_leaves_no_room_for():
    policy = policy_of(3, a=2, b=2)
    use(policy, "a", 0, -1)
    policy.acquire("for b", "b")
    assert policy.decide(1).refuse == {"for b": ["a"]}


def test_a_soft_pin_goes_last():
    policy = policy_of(2, firm_pins=False, a=1, b=1, c=1, large=2)
    use(policy, "a", 0, -1)
    use(policy, "b", 1)
    assert use(policy, "c", 2) == ["b"]
    assert use(policy, "large", 3) == ["c", "a"]


def test_a_model_that_failed_retries_at_once_but_evicts_only_after_a_while():
    policy = policy_of(1, good=1, broken=1)
    for now_s in 0, 1:
        policy.acquire("try", "broken")
        assert policy.decide(now_s).load == ["broken"]
        policy.failed("broken", now_s)
        assert policy.decide(now_s).refuse == {"try": []}
    use(policy, "good", 2)
    policy.acquire("again", "broken")
    decisions = policy.decide(3)
    assert (decisions.refuse, decisions.unload) == ({"again": []}, {})
    assert use(policy, "broken", 1 + RETRY_EVICTION_S) == ["good"]


class Simulation:
    """Keeps its own books of processes and answers. Two clients keep the first model busy without a gap."""

    END_S, LONGEST_ANSWER_S, LONGEST_CHANGE_S = 300, 3, 1

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.policy = Policy(firm_pins=seed % 2 == 0)
        self.policy.capacity.update(memory=10, gpu=1)
        for name in "abcdef":
            needs = +Counter(memory=self.random.randint(1, 10), gpu=self.random.random() < 0.3)
            self.policy.slots[name] = Slot(needs, self.random.choice([0, 5, 50]))
        self.events, self.order, self.now_s = [], itertools.count(), 0.0
        self.processes, self.waiting, self.answering = {}, {}, {}
        self.seen, self.longest_wait_s = Counter(), 0.0

    def after(self, longest_s, action, *arguments):
        heapq.heappush(
            self.events, (self.now_s + self.random.uniform(0, longest_s), next(self.order), action, arguments)
        )

    def run(self):
        for client in "hot", "hot", "any", "any", "any":
            self.after(1, self.arrive, client)
        self.after(20, self.meddle)
        while self.events:
            if (expiry_s := self.policy.next_expiry_s()) < self.events[0][0]:
                self.now_s = max(self.now_s, expiry_s)
            else:
                self.now_s, _, action, arguments = heapq.heappop(self.events)
                action(*arguments)
            self.carry_out(self.policy.decide(self.now_s))
            assert sum((self.policy.slots[name].needs for name in self.processes), Counter()) <= self.policy.capacity

    def arrive(self, client):
        if self.now_s < self.END_S:
            ticket, model = (next(self.order), client), "a" if client == "hot" else self.random.choice("abcdef")
            self.waiting[ticket] = model, self.now_s
            self.policy.acquire(ticket, model, self.random.choices([None, 0, 2, -1], [90, 4, 4, 2])[0])
            if self.random.random() < 0.1:
                self.after(2, self.leave, ticket)

    def leave(self, ticket):
        if self.waiting.pop(ticket, None) or self.answering.pop(ticket, None):
            self.policy.release(ticket, self.now_s)
            self.after(0 if ticket[1] == "hot" else 5, self.arrive, ticket[1])

    def meddle(self):
        if self.random.random() < 0.5:
            self.policy.expire(self.random.choice("abcdef"))
        elif self.processes.get(name := self.random.choice("abcdef")) == "ready":
            self.policy.restarting(name)
            self.start(name)
        if self.now_s < self.END_S:
            self.after(10, self.meddle)

    def start(self, name):
        self.processes[name] = start = next(self.order)
        self.after(self.LONGEST_CHANGE_S, self.finish_loading, name, start)

    def finish_loading(self, name, start):
        if self.processes.get(name) != start:
            return
        if self.random.random() < 0.03:
            del self.processes[name]
            self.policy.failed(name, self.now_s)
        else:
            self.processes[name] = "ready"
            self.policy.loaded(name, self.now_s)

    def finish_unloading(self, name):
        del self.processes[name]
        self.policy.unloaded(name)

    def carry_out(self, decisions):
        for ticket in decisions.grant:
            model, since_s = self.waiting.pop(ticket)
            assert self.processes[model] == "ready"
            self.answering[ticket], self.longest_wait_s = model, max(self.longest_wait_s, self.now_s - since_s)
            self.after(self.LONGEST_ANSWER_S, self.leave, ticket)
        for ticket in decisions.refuse:
            del self.waiting[ticket]
            self.after(5, self.arrive, ticket[1])
        for name, successor in decisions.unload.items():
            assert name not in self.answering.values()
            assert self.processes[name] != "ending"
            self.processes[name] = "ending"
            self.seen["evicted" if successor else "expired"] += 1
            self.after(self.LONGEST_CHANGE_S, self.finish_unloading, name)
        for name in decisions.load:
            assert name not in self.processes
            self.start(name)


@pytest.mark.parametrize("seed", range(12))
def test_simulated_clients_never_overfill_memory_lose_an_answer_or_starve(seed):
    (simulation := Simulation(seed)).run()
    assert not simulation.waiting
    assert simulation.seen["evicted"] > 5
    # At worst each of the five clients has a turn first, in which one model drains and ends, and another loads.
    assert simulation.longest_wait_s < 5 * (Simulation.LONGEST_ANSWER_S + 2 * Simulation.LONGEST_CHANGE_S)
