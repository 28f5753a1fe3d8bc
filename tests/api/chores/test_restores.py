import shutil

from harness.sounds import wav
from harness.waiting import until
from tests.api.routes.test_loras import adapter


def test_a_restored_backup_revives_no_secret_nothing_erased_and_no_replaced_file(cluster, tmp_path):
    def new_key():
        secret = cluster.create_key()
        return cluster.client(secret), f"/v1/keys/{secret.split('_')[1]}"

    def keep(name):
        """Returns the paths that delete what it has kept."""
        upload = keeper.post("/v1/files", files={"file": (name, b"words")}).json()
        sample = {"audio_sample": wav(1, seconds=2)}
        keeper.post("/v1/audio/voices", data={"name": name}, files=sample).raise_for_status()
        keeper.put(f"/v1/loras/{name}", content=adapter()).raise_for_status()
        return [f"/v1/files/{upload['id']}", f"/v1/audio/voices/{name}", f"/v1/loras/{name}"]

    def kept_bytes():
        owners = [path.rpartition("/")[2] for path in (keeper_path, rotated_path)]
        return [cluster.redis.client.hget(f"inkmill:2:stored:{owner}", "files") for owner in owners]

    cluster.start_api()
    keeper, keeper_path = new_key()
    deleted = keep("deleted")
    spared_upload = keep("spared")[0]
    cluster.submit(http=keeper, group="lot")
    (erased, erased_path), (rotated, rotated_path), (revoked, revoked_path) = (new_key() for _ in range(3))
    cluster.submit(http=erased)
    for http in (rotated, revoked):
        http.put("/v1/loras/early", content=adapter()).raise_for_status()
    secret_job = cluster.submit()
    draft = cluster.submit(destination="final.png", seed=1)
    cluster.redis.pause()
    shutil.copytree(cluster.redis.folder, tmp_path / "backup")
    cluster.redis.resume()

    for path in (*deleted, "/v1/groups/lot"):
        keeper.delete(path).raise_for_status()
    for name in ("early", "late"):
        rotated.put(f"/v1/loras/{name}", content=adapter(rank=8)).raise_for_status()
    spared_bytes = kept_bytes()
    cluster.cancel(draft)
    worker = cluster.start_worker()
    final = cluster.finish(cluster.submit(destination="final.png", seed=2))
    picture = cluster.download(final)
    newcomer, newcomer_path = new_key()
    forgotten = [cluster.finish(cluster.submit(http=http)) for http in (rotated, newcomer)]
    new_secret = cluster.http.post(f"{rotated_path}/rotate").json()["key"]
    for path in (f"{erased_path}?erase=true", revoked_path, f"/v1/jobs/{secret_job['id']}"):
        cluster.http.delete(path).raise_for_status()

    for process in (worker, cluster.api, cluster.redis):
        process.kill()
    shutil.rmtree(cluster.redis.folder)
    shutil.copytree(tmp_path / "backup", cluster.redis.folder)
    cluster.redis.start()
    cluster.start_api()

    assert [http.get("/v1/me").status_code for http in (erased, rotated, revoked)] == [401] * 3
    assert cluster.client(new_secret).get("/v1/me").status_code == 200
    assert [job["id"] for job in cluster.http.get("/v1/jobs?owner=*").json()["data"]] == [draft["id"]]
    found = [keeper.get(path).status_code for path in (deleted[0], "/v1/groups/lot", spared_upload)]
    voices = keeper.get("/v1/audio/voices").json()["uploaded_voices"]
    assert (found, [voice["name"] for voice in voices]) == ([404, 404, 200], ["spared"])
    assert kept_bytes() == spared_bytes
    assert len(cluster.stored("/early/")) == 2  # Revoking a key erases nothing.
    cluster.start_worker()
    cluster.finish(draft)
    assert cluster.read(final["output"][0]) == picture
    later = cluster.finish(cluster.submit(destination="final.png", seed=3))
    assert cluster.read(final["output"][0]) == cluster.download(later) != picture
    for job, path in zip(forgotten, (rotated_path, newcomer_path), strict=True):
        assert cluster.stored(f"outputs/{job['id']}")
        cluster.http.delete(f"{path}?erase=true").raise_for_status()
        assert not cluster.stored(job["id"])


def test_redis_forgets_a_holder_with_its_job_and_a_derived_name_is_still_reused(service, customer):
    for _ in range(2):
        job = service.finish(service.submit(http=customer, destination="shoe.png", n=2))
        assert job["output"][1]["key"].endswith("/shoe-2.png")
        customer.delete(f"/v1/jobs/{job['id']}").raise_for_status()
        assert not service.redis.client.exists(f"inkmill:2:holders:{customer.owner}")


def test_a_key_that_is_revoked_straight_in_redis_enters_the_journal(service, customer):
    assert service.run("keys", "revoke", customer.owner).wait() == 0
    until(lambda: service.stored(f"journal/keys/{customer.owner}/revoked"))
