import pytest

from benchmarks.fleet.simulation import compare_policies, h100_costs
from benchmarks.report import Report
from inkmill.infra.queue.fleet import Load
from inkmill.infra.queue.leases import Progress
from inkmill.infra.redis.keyspace import Key
from tests.infra.conftest import MODEL


@pytest.mark.parametrize(
    ("jobs", "backlog_seconds", "arriving", "desired"),
    [(0, 0, 5, 0), (1, 0.01, 0, 1), (100, 600, 4, 15), (100, 601, 4, 16), (3, 6000, 0, 3)],
)
def test_desired_workers_covers_arrivals_and_backlog_within_the_number_of_jobs(
    jobs, backlog_seconds, arriving, desired
):
    load = Load(
        queued=jobs,
        running=0,
        ready_workers=0,
        backlog_seconds=backlog_seconds,
        arriving_seconds_per_second=arriving,
    )
    assert load.desired_workers(target_utilization=0.8, target_wait_seconds=60) == desired


def test_a_large_fleet_keeps_a_smaller_share_spare_and_running_jobs_ask_for_no_more():
    load = Load(
        queued=0, running=500, ready_workers=500, backlog_seconds=9000, arriving_seconds_per_second=400
    )
    assert load.desired_workers(target_utilization=0.8, target_wait_seconds=15) == 420


@pytest.mark.anyio
async def test_the_backlog_includes_what_running_jobs_have_left(desk):
    await desk.submit(50)
    await desk.submit(70)
    job = await desk.claim()
    await desk.leases.renew([Progress(job.id, job.token, True, 3, cost_left=5, cost_ahead=0)])
    load = await desk.load()
    assert (load.queued, load.running, load.backlog_seconds) == (1, 1, 75)
    assert load.arriving_seconds_per_second == pytest.approx(120 / 60, rel=0.1)


@pytest.mark.anyio
async def test_a_silent_worker_is_forgotten(desk):
    silent, alive = await desk.add_worker(), await desk.add_worker()
    desk.redis.zadd(Key.ALIVE(), {f"{silent.id} {MODEL}": 1})
    await desk.queue.reap()
    workers, loads = await desk.fleet.survey([MODEL])
    assert (workers, loads[MODEL].ready_workers) == ([alive], 1)


def test_in_the_simulation_no_rival_is_both_quicker_and_cheaper_than_desired_workers():
    report = Report("no hardware")
    compare_policies(report, 10, h100_costs(), start_seconds=120, seed=1)
    assert [figure["value"] for figure in report.figures.values()] == [0, 0, 0]
