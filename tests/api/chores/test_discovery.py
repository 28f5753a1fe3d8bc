import anyio

from harness.waiting import until
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.worker.shared.failures import Failures
from tests.cli.calls import QUICK_FLAGS, inkmill


async def fail_to_load(cluster, model):
    database = Database(cluster.redis.url)
    failures = Failures(database, Settings(lease_seconds=600))
    failures.add(model, "/secret/path is missing")
    await failures._report()
    await database.close()


def test_the_backlog_of_a_model_that_failed_to_load_asks_for_no_more_cards(cluster):
    def desired():
        return cluster.fleet()["models"]["draw"]["desired_workers"]

    cluster.start_api(
        model=None,
        models="draw=qwen-image-2.1:sandbox,edit=qwen-image-2.1:sandbox",
        target_wait_seconds=1e-9,
    )
    for _ in range(4):
        cluster.submit(model="edit")
    assert desired() == 4
    anyio.run(fail_to_load, cluster, "edit")
    until(lambda: desired() == 1)


def test_a_job_says_that_it_waits_because_its_model_failed_to_load(cluster, tmp_path):
    cluster.start_api()
    job = cluster.submit()
    assert (job["waiting_for_worker"], job["model_not_loaded"]) == (True, False)
    anyio.run(fail_to_load, cluster, "sandbox")
    until(lambda: cluster.get(job)["model_not_loaded"])
    assert "secret" not in str(cluster.get(job))
    assert "queued, its model failed to load" in inkmill(cluster, "jobs", "show", job["id"]).out

    (tmp_path / "rows").write_text("a\nb\n")
    commands = (
        ("generate", "a", *QUICK_FLAGS, "-o", tmp_path / "a.png"),
        ("batch", tmp_path / "rows", *QUICK_FLAGS, "-o", tmp_path / "batch"),
        ("jobs", "show", job["id"], "-o", tmp_path / "b.png"),
    )
    waiting = [cluster.run(*map(str, words), f"--url={cluster.url}") for words in commands]
    until(lambda: all("failed to load" in command.log for command in waiting))
    cluster.start_worker()
    assert [(command.wait(), command.log.count("failed to load")) for command in waiting] == [(0, 1)] * 3
    assert not cluster.get(job)["model_not_loaded"]
