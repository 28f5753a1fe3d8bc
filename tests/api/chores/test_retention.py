import os
import time

from harness.receiver import Answer
from harness.waiting import until


def gone(cluster, job):
    return cluster.http.get(f"/v1/jobs/{job['id']}").status_code == 404


def test_expired_jobs_leave_nothing_and_a_waiting_edit_keeps_its_reference(cluster):
    cluster.start_api()
    worker = cluster.start_worker()
    first = cluster.finish(cluster.submit())
    worker.terminate()
    worker.wait()
    edit = cluster.submit(images=[f"job:{first['id']}"], webhook=cluster.receiver.url)
    cluster.api.kill()
    cluster.redis.client.delete("inkmill:2:chore:expire", "inkmill:2:chore:sweep")
    cluster.start_api(job_retention_seconds=0.5, image_retention_seconds=0.5, sweep_seconds=0.5)
    until(lambda: gone(cluster, first) and not cluster.stored(first["id"]))

    cluster.start_worker()
    assert until(lambda: cluster.receiver.calls)[0].json()["type"] == "job.succeeded"
    until(lambda: gone(cluster, edit) and not cluster.stored())
    patterns = ("*job*", "*owned*", "*retained*", "*owed*", "*receivers", "rq:finished*")
    assert [key for pattern in patterns for key in cluster.redis.client.keys(pattern)] == []


def test_images_may_expire_before_their_job_but_not_before_its_webhook(cluster):
    cluster.start_api(image_retention_seconds=0.3)
    cluster.start_worker()
    owed = cluster.finish(cluster.submit(webhook=cluster.receiver.serve("/", Answer(503))))
    job = cluster.finish(cluster.submit())
    until(lambda: cluster.get(job)["output"][0]["url"] is None)
    assert not cluster.stored(job["id"])
    assert "expired" in cluster.post(images=[f"job:{job['id']}"]).text
    assert cluster.download(owed)


def test_the_sweep_removes_orphans_and_spares_images_kept_for_ever_and_strangers_files(cluster):
    cluster.start_api(job_retention_seconds=2, image_retention_seconds="forever", sweep_seconds=0.3)
    waiting, root = cluster.submit(), cluster.settings["store"]
    nobody = "job_" + "0" * 28
    orphans = [f"inputs/{nobody}/a-0", f"inputs/{waiting['id']}/a-0", f"outputs/{waiting['id']}/stale-0.png"]
    orphans.append(f"probes/{'0' * 16}.json")
    adapter = f"loras/operator/style/1-{'0' * 32}"
    orphans.append(f"{adapter}.0123abcd.partial")
    spared = ["notes.txt", "probes/voyager.json", "outputs/holiday/1.png", f"outputs/{nobody}/a-0.png"]
    spared += [adapter, "loras/theirs.partial"]
    for key in orphans + spared:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).touch()
        if key in spared:
            os.utime(root / key, (0, time.time() - 1e8))
    until(lambda: not any((root / key).exists() for key in orphans))
    cluster.start_worker()
    image = cluster.finish(waiting)["output"][0]["key"]
    until(lambda: gone(cluster, waiting))
    assert all((root / key).exists() for key in [*spared, image])
