"""Which leases a worker renews at each turn, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from inkmill.infra.queue.job import Order
from inkmill.infra.queue.leases import Standing
from inkmill.infra.settings import Settings
from inkmill.worker.attempt import Attempt, Services
from inkmill.worker.loop import WorkLoop

pytestmark = pytest.mark.anyio

TURN_SECONDS = 0.25


class Crowd:
    """It stands in for the leases of jobs that have begun, and notes what is renewed."""

    def __init__(self, monkeypatch):
        self.now = 0
        self.standings = {}
        self.attempts = []
        self.services = Services(None, self, None, None, None, Settings(lease_seconds=8))
        self.loop = WorkLoop(self.services)
        monkeypatch.setattr("inkmill.worker.loop.time", SimpleNamespace(monotonic=lambda: self.now))

    def is_moderated(self, job):
        return False

    async def renew(self, jobs, other_cost):
        self.renewed = [job.id for job in jobs]
        assert other_cost + sum(job.cost_left for job in jobs) == len(self.attempts)
        return [self.standings.get(job.id, Standing.HELD) for job in jobs]

    def join(self, count, begun=True):
        about = {"order": Order(input={}, outputs=1, steps=1), "outputs": [], "cost": 1, "owner": "a"}
        ids = range(len(self.attempts), len(self.attempts) + count)
        for number in ids:
            job = SimpleNamespace(id=number, token="", priority=None, previewed=False, **about)
            attempt = Attempt(job, self.services)
            attempt._work = SimpleNamespace(
                begun=begun, steps_done=0, gpu_seconds=0, remainder=attempt.remainder
            )
            self.attempts.append(attempt)
        return list(ids)

    async def turn(self):
        self.now += TURN_SECONDS
        await self.loop._renew_due(self.attempts)
        return self.renewed


@pytest.fixture
def crowd(monkeypatch):
    return Crowd(monkeypatch)


async def test_a_few_jobs_are_renewed_at_every_turn(crowd):
    jobs = crowd.join(20)
    assert [await crowd.turn() for _ in range(3)] == [jobs] * 3


async def test_a_crowd_takes_turns_and_each_job_has_one_in_every_beat(crowd):
    waves = []
    for _ in range(4):
        waves.append(crowd.join(500))
        assert await crowd.turn() == waves[-1]
    assert [await crowd.turn() for _ in range(8)] == waves * 2


async def test_a_job_that_is_watched_or_has_not_begun_waits_for_no_turn(crowd):
    watched, previewed, *_ = crowd.join(600)
    [unbegun] = crowd.join(1, begun=False)
    crowd.standings = {watched: Standing.WATCHED, previewed: Standing.PREVIEWED}
    await crowd.turn()
    assert await crowd.turn() == [watched, previewed, unbegun]
