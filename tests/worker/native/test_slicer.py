from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.waiting import until
from inkmill.infra.queue.job import Priority
from inkmill.worker.native.scheduler import next_batch
from inkmill.worker.native.slicer import TimeSlicer
from inkmill.worker.native.ticket import Ticket

BUDGET = 100
MEMORY = 10
LONG = {"prompt": "[slow]", "num_inference_steps": 200}


@dataclass
class Sample:
    tokens: int
    steps: int
    step: int = 0
    finish_cost: float = 0

    @property
    def step_cost(self):
        return self.tokens


@dataclass
class Task:
    samples: list
    memory_bytes: int
    cost: float


def ticket(owner, tokens, steps, memory=1, **marks):
    return Ticket(Task([Sample(tokens, steps)], memory, tokens * steps), owner, **marks)


def play(arrivals):
    """Run tickets, each from its time of arrival, and return when each ended."""
    slicer, held, ended, now = TimeSlicer(), [], {}, 0
    arrivals = sorted(arrivals, key=lambda arrival: arrival[0])
    while arrivals or held:
        now = now if held else max(now, arrivals[0][0])
        while arrivals and arrivals[0][0] <= now:
            held.append(arrivals.pop(0)[1])
        ordered = slicer.order(held)
        batch = next_batch(ordered, BUDGET, MEMORY)
        slicer.charge(ordered, batch)
        assert batch
        for each, sample in batch:
            each.begun = True
            sample.step += 1
            now += sample.step_cost
        assert sum(each.task.memory_bytes for each in held if each.begun) <= MEMORY
        ended |= {each: now for each in held if each.computed}
        held = [each for each in held if not each.computed]
    return ended


@pytest.mark.parametrize(("tokens", "steps"), [(5, 4), (60, 20), (400, 20), (900, 5)])
def test_a_short_job_ends_within_twice_its_time_and_two_steps_of_the_long_one(tokens, steps):
    short = ticket("b", tokens, steps)
    ended = play([(0, ticket("a", 400, 40)), (0, ticket("a", 400, 40)), (1001, short)])
    assert ended[short] - 1001 <= 2 * short.cost + 2 * 400


def test_a_stream_of_short_jobs_leaves_the_long_one_half_of_the_device():
    long = ticket("a", 400, 40)
    ended = play([(0, long), *((50 * number + 1, ticket("b", 60, 1)) for number in range(600))])
    assert 1.8 * long.cost <= ended[long] <= 2.1 * long.cost


def test_no_job_cuts_in_on_its_own_owner_a_higher_priority_or_without_memory():
    for short in (ticket("a", 60, 2), ticket("b", 60, 2, priority=Priority.LOW), ticket("b", 60, 2, MEMORY)):
        long = ticket("a", 400, 40)
        assert play([(0, long), (1, short)])[long] == long.cost


tickets = st.builds(
    ticket,
    st.sampled_from("abcd"),
    st.sampled_from([10, 60, 400]),
    st.integers(1, 30),
    st.integers(1, MEMORY),
    priority=st.sampled_from(Priority),
    alone=st.booleans(),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5000), tickets), max_size=8))
def test_every_job_ends_within_the_memory(arrivals):
    assert len(play(arrivals)) == len(arrivals)


def test_another_keys_short_job_runs_beside_a_backlog_and_a_reserve_moves_to_a_new_worker(cluster):
    cluster.start_api()
    cluster.start_worker(test_token_budget=1)
    backlog = [cluster.submit(**LONG) for _ in range(5)]
    until(lambda: cluster.get(backlog[1])["status"] == "running")
    with cluster.client(cluster.create_key()) as http:
        short = cluster.finish(cluster.submit(http=http, seed=1), seconds=15)
    assert [cluster.get(job)["status"] for job in backlog] == ["running"] * 2 + ["queued"] * 3
    assert (short["attempts"], cluster.get(backlog[1])["progress"]["step"]) == (1, 0)

    cluster.start_worker(test_token_budget=1)
    assert cluster.until_step(backlog[1])["attempts"] == 1
    assert cluster.get(backlog[0])["status"] == "running"
