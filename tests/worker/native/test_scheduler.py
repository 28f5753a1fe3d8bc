from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from inkmill.infra.queue.job import Priority
from inkmill.worker.native.scheduler import driest_first, next_batch
from inkmill.worker.native.ticket import Ticket

BUDGET, MEMORY = 100, 10


@dataclass
class Sample:
    tokens: int
    steps: int = 2
    step: int = 0


@dataclass
class Task:
    samples: list
    memory_bytes: int
    lasts_seconds: float = 0


def entry(*tokens, memory=1, started=False, urgent=False, **marks):
    marks["priority"] = Priority.HIGH if urgent else Priority.NORMAL
    made = Ticket(Task([Sample(count) for count in tokens], memory), **marks)
    made.begun = started
    return made


def chosen(*entries):
    return [entries.index(each) for each, _ in next_batch(entries, BUDGET, MEMORY)]


def test_small_images_share_a_step_and_a_large_one_has_its_own():
    assert chosen(entry(25, 25), entry(50), entry(1)) == [0, 0, 1]
    assert chosen(entry(400), entry(1)) == [0]


def test_a_small_job_does_not_overtake_one_that_waits_for_rows_or_memory():
    assert chosen(entry(60), entry(60), entry(10)) == [0]
    assert chosen(entry(10, memory=6), entry(10, memory=6), entry(10)) == [0]


def test_new_listeners_and_those_about_to_run_dry_come_before_those_who_are_far_ahead():
    ahead, nearly_dry = (entry(50, started=True, began_at=at) for at in (100, 103))
    ahead.task.lasts_seconds = 9
    nearly_dry.task.lasts_seconds = 1
    new = entry(50)
    batch = next_batch(driest_first([ahead, nearly_dry, new]), BUDGET, MEMORY)
    assert [ticket for ticket, _ in batch] == [new, nearly_dry]


def test_an_urgent_job_takes_over_only_if_memory_allows():
    assert chosen(entry(100, started=True), entry(100, urgent=True)) == [1]
    assert chosen(entry(100, started=True, memory=6), entry(100, urgent=True, memory=6)) == [0]


def test_a_job_that_was_in_a_crash_shares_the_device_with_nothing():
    assert chosen(entry(1, started=True), entry(1, alone=True), entry(1)) == [0]
    assert chosen(entry(1, 1, alone=True), entry(1)) == [0, 0]
    assert chosen(entry(1, alone=True, started=True), entry(1, urgent=True)) == [0]


def test_one_job_at_a_time_writes_beside_the_steps_of_any_image():
    assert chosen(entry(0), entry(400)) == [0, 1]
    assert chosen(entry(400), entry(0, 0), entry(0)) == [0, 1, 1]


jobs = st.builds(
    lambda tokens, memory, urgent, alone: entry(*tokens, memory=memory, urgent=urgent, alone=alone),
    st.lists(st.sampled_from([0, 10, 60, 400]), min_size=1, max_size=3),
    st.integers(1, MEMORY),
    st.booleans(),
    st.booleans(),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(jobs, max_size=8))
def test_every_job_ends_and_no_step_passes_a_limit(arriving):
    entries = []
    while arriving or entries:
        entries += [arriving.pop()] if arriving else []
        batch = next_batch(entries, BUDGET, MEMORY)
        assert batch
        for each, sample in batch:
            each.begun, sample.step = True, sample.step + 1
        started = [each for each in entries if each.begun]
        rows = [sample.tokens for _, sample in batch if sample.tokens]
        assert len(rows) <= 1 or sum(rows) <= BUDGET
        assert sum(each.task.memory_bytes for each in started) <= MEMORY
        assert len(started) == 1 or not any(each.alone for each in started)
        entries = [each for each in entries if each.unfinished]
