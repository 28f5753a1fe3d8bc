"""A Redis and a store belong together. Operators' mistakes with either lose nothing."""

import resource
import shutil

import psutil

from harness.ports import free_port
from harness.waiting import until

HASTY = {"sweep_seconds": 0.2, "lease_seconds": 2}


def ready(cluster):
    return cluster.http.get("/readyz").status_code == 200


def until_swept(cluster):
    """Leave an orphan, and wait for the sweep to take it. Twice, so that one whole sweep has passed."""
    for _ in range(2):
        orphan = cluster.settings["store"] / f"probes/{'0' * 16}.json"
        orphan.parent.mkdir(exist_ok=True)
        orphan.touch()
        until(lambda orphan=orphan: not orphan.exists())


def with_files(cluster):
    """A job that has succeeded, and an edit of it that waits."""
    worker = cluster.start_worker()
    done = cluster.finish(cluster.submit())
    worker.terminate()
    worker.wait()
    return done, cluster.submit(images=[f"job:{done['id']}"])


def test_a_process_with_the_wrong_database_or_store_is_refused_and_changes_nothing(cluster, tmp_path):
    cluster.start_api(image_retention_seconds="forever")
    _, waiting = with_files(cluster)
    before = cluster.stored("")
    stray = {"port": free_port(), "image_retention_seconds": 0.1, "job_retention_seconds": 0.1} | HASTY
    other_database = cluster.redis.url.removesuffix("0") + "1"
    other = cluster.run("api", redis_url=other_database, store=tmp_path / "other", port=free_port())
    cluster.until_logged(other, "Listening")
    for mistake in (
        {"redis_url": cluster.redis.url.removesuffix("0") + "2"},
        {"redis_url": other_database},
        {"store": tmp_path / "mistyped"},
        {"store": tmp_path / "other"},
    ):
        for role in ("api", "worker"):
            refused = cluster.run(role, **stray | mistake)
            assert (refused.wait(), "--adopt-store" in refused.log) == (2, True)
    assert (cluster.stored(""), (tmp_path / "mistyped").exists()) == (before, False)
    cluster.start_worker()
    cluster.finish(waiting)


def test_a_marker_that_was_deleted_comes_back_and_stops_no_worker(cluster):
    cluster.start_api()
    _, waiting = with_files(cluster)
    root = cluster.settings["store"]
    before = cluster.stored(".json")
    cluster.api.pause()
    (root / "installation.json").unlink()
    cluster.start_worker()
    cluster.api.resume()
    cluster.finish(waiting)
    assert (ready(cluster), cluster.stored(".json")) == (True, before)


def test_a_restored_redis_sweeps_nothing_that_it_has_forgotten(cluster, tmp_path):
    cluster.settings |= HASTY | {"image_retention_seconds": "forever"}
    cluster.start_api()
    known = cluster.submit()
    cluster.redis.pause()
    shutil.copytree(cluster.redis.folder, tmp_path / "backup")
    cluster.redis.resume()
    with_files(cluster)
    cluster.finish(known)
    before = cluster.stored()

    cluster.redis.kill()
    shutil.rmtree(cluster.redis.folder)
    shutil.copytree(tmp_path / "backup", cluster.redis.folder)
    cluster.redis.start()

    until_swept(cluster)
    assert (cluster.get(known)["status"], len(before), cluster.stored()) == ("queued", 3, before)


def test_after_flushall_nobody_gets_in_and_nothing_is_deleted_even_once_the_store_is_adopted(cluster):
    cluster.settings |= HASTY
    cluster.start_api()
    with_files(cluster)
    cluster.api.kill()
    cluster.start_api(api_key=None)
    cluster.create_key()
    before = cluster.stored()
    cluster.redis.client.flushall()
    assert cluster.client(None).get("/v1/jobs").status_code == 401
    assert cluster.http.get("/readyz").json()["error"]["code"] == "installation_mismatch"

    cluster.api.kill()
    assert cluster.run("api").wait() == 2
    cluster.start_api(adopt_store=True)
    until_swept(cluster)
    assert cluster.stored() == before
    cluster.start_worker()
    cluster.finish(cluster.submit())


def test_a_flag_that_is_left_on_adopts_neither_an_unmounted_folder_nor_an_empty_redis(cluster, tmp_path):
    cluster.settings["adopt_store"] = True
    cluster.start_api().kill()
    unmounted = tmp_path / "mount"
    unmounted.mkdir()
    for mistake in ({"store": unmounted}, {"redis_url": cluster.redis.url.removesuffix("0") + "1"}):
        refused = cluster.run("api", **mistake)
        assert (refused.wait(), "used before" in refused.log) == (2, True)
    assert list(unmounted.iterdir()) == []
    cluster.start_api().kill()
    (unmounted / "adopt").touch()
    cluster.start_api(store=unmounted)
    assert (ready(cluster), (unmounted / "adopt").exists()) == (True, False)


def test_a_worker_whose_folder_is_unmounted_writes_nothing_and_waits(cluster, tmp_path):
    cluster.start_api()
    root = cluster.settings["store"]
    mount = tmp_path / "mount"
    mount.symlink_to(root)
    worker = cluster.start_worker(store=mount)
    first = cluster.finish(cluster.submit())
    mount.unlink()
    mount.mkdir()
    jobs = [cluster.submit(), cluster.submit(images=[f"job:{first['id']}"])]
    until(lambda: len(worker.events("Waiting out an outage")) >= 2)
    assert list(mount.iterdir()) == []
    mount.rmdir()
    mount.symlink_to(root)
    for job in jobs:
        assert cluster.download(cluster.finish(job))


def test_files_that_cannot_be_deleted_hold_up_no_others(cluster):
    cluster.start_api()
    cluster.start_worker()
    *stuck, last = [cluster.finish(cluster.submit()) for _ in range(10)]
    for job in stuck:  # Not even root can unlink a folder.
        path = cluster.settings["store"] / job["output"][0]["key"]
        path.unlink()
        path.mkdir()
    cluster.api.kill()
    cluster.redis.client.delete("inkmill:2:chore:expire")
    cluster.start_api(job_retention_seconds=0.1, image_retention_seconds=0.1)
    until(lambda: cluster.http.get("/v1/jobs").json()["data"] == [])
    assert (cluster.stored(last["id"]), len(cluster.api.events("A file could not be deleted"))) == ([], 9)


def test_groups_and_uploads_expire_but_an_upload_counts_from_its_last_use(cluster):
    cluster.start_api(job_retention_seconds=1.5)
    cluster.start_worker()
    picture = cluster.download(cluster.finish(cluster.submit(group="lot")))
    unused, used = (cluster.http.post("/v1/files", files={"file": picture}).json()["id"] for _ in range(2))

    def use():
        body = {"input": {"prompt": "", "images": [f"file:{used}"]}}
        cluster.http.post("/v1/jobs/check", json=body).raise_for_status()

    until(lambda: use() or not cluster.stored(unused))
    use()
    until(lambda: not cluster.stored(used) and cluster.http.get("/v1/groups/lot").status_code == 404)
    assert cluster.redis.client.keys("*lot*") == cluster.redis.client.keys("*upload*") == []


def test_an_api_is_not_ready_while_redis_or_the_store_takes_no_writes(cluster):
    cluster.start_api()
    assert ready(cluster)
    cluster.redis.client.replicaof("127.0.0.1", free_port())
    assert not ready(cluster)
    cluster.redis.client.replicaof("NO", "ONE")
    until(lambda: ready(cluster))

    process = psutil.Process(cluster.api.pid)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # As a full disk does, this fails a write.
    assert cluster.http.get("/readyz").json()["error"]["code"] == "store_unavailable"
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    assert ready(cluster)
