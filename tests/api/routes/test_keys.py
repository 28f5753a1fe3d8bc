"""The routes for keys and usage, and the filters of the job list."""

import hashlib
import subprocess
from datetime import UTC, datetime

import pytest

from harness.waiting import until
from tests.api.answers import code

LONG = {"prompt": "[slow]", "num_inference_steps": 200}
DROPPED = "Job dropped: it had ended, or gone to another worker"


def usage(http, **parameters):
    return http.get("/v1/usage", params=parameters).raise_for_status().json()["data"]


def test_a_key_is_created_changed_rotated_and_revoked_without_a_shell(service):
    made = service.http.post("/v1/keys", json={"label": "a shop", "max_running": 2, "per_minute": 0}).json()
    path = f"/v1/keys/{made['id']}"
    assert (made["max_running"], made["per_minute"], made["max_waiting"]) == (2, None, 1000)
    assert made["key"] not in service.http.get("/v1/keys").text
    with service.client(made["key"]) as old:
        job = service.finish(service.submit(http=old))
        for refused in (
            old.get("/v1/keys"),
            old.patch(path, json={}),
            old.post(f"{path}/rotate"),
            old.delete(path),
        ):
            assert code(refused) == (403, "forbidden")
        service.http.patch(path, json={"max_running": 0, "monthly_gpu_seconds": 90}).raise_for_status()
        me = old.get("/v1/me").json()
        assert (me["label"], me["max_running"], me["monthly_gpu_seconds"]) == ("a shop", None, 90)
        assert (me["max_waiting"], "key" in me) == (1000, False)
        rotated = service.http.post(f"{path}/rotate").json()
        assert old.get("/v1/me").status_code == 401
    with service.client(rotated["key"]) as new:
        assert new.get(f"/v1/jobs/{job['id']}").json()["owner"] == made["id"]
        assert code(service.http.delete(path, params={"erse": "true"})) == (400, "unknown_field")
        assert service.http.delete(path).status_code == 204
        assert new.get("/v1/me").status_code == 401
    assert service.get(job)
    assert code(service.http.post(f"{path}/rotate")) == (409, "key_revoked")


def test_a_new_secret_is_handed_over_although_the_store_cannot_note_it_yet(puppet):
    key_id = puppet.create_key().split("_")[1]
    obstacle = puppet.settings["store"] / "journal/keys" / key_id
    obstacle.parent.mkdir(parents=True, exist_ok=True)
    obstacle.touch()
    answer = puppet.http.post(f"/v1/keys/{key_id}/rotate")
    obstacle.unlink()
    with puppet.client(answer.raise_for_status().json()["key"]) as http:
        assert http.get("/v1/me").json()["id"] == key_id
    until(lambda: puppet.stored(f"journal/keys/{key_id}/1"))


@pytest.mark.parametrize(
    "body", [{}, {"label": "a\n"}, {"label": "a", "max_runing": 1}, {"label": "a", "max_waiting": -1}]
)
def test_a_bad_key_request_is_refused(service, body):
    assert service.http.post("/v1/keys", json=body).status_code == 400


def test_usage_outlives_jobs_and_counts_the_time_of_canceled_ones(service, customer):
    done = service.finish(service.submit(http=customer, n=2))
    canceled = service.until_step(service.submit(http=customer, **LONG), 3)
    service.cancel(canceled)
    until(lambda: canceled["id"] in str(service.worker.events(DROPPED)))
    canceled = service.get(canceled)
    for job in (done, canceled):
        customer.delete(f"/v1/jobs/{job['id']}").raise_for_status()

    today = str(datetime.now(UTC).date())
    [row] = usage(customer)
    assert canceled["gpu_seconds"] > 0
    assert row == {
        "date": today,
        "owner": customer.owner,
        "model": "sandbox",
        "jobs": 2,
        "outputs": 2,
        "label": "test",
        "audio_seconds": 0,
        "characters": 0,
        "megapixels": 2 * 64 * 64 / 1e6,
        "gpu_seconds": pytest.approx(done["run"]["gpu_seconds"] + canceled["gpu_seconds"], abs=1e-3),
    }
    assert row in usage(service.http, **{"from": "2020-01-01", "to": today})
    assert usage(customer, to="2020-02-01") == []
    assert code(customer.get("/v1/usage", params={"owner": "operator"}))[0] == 403
    assert code(customer.get("/v1/usage", params={"from": today, "to": "2020-01-01"}))[0] == 400


def test_a_key_past_its_monthly_cap_is_refused_until_the_cap_is_raised(service, customer):
    path = f"/v1/keys/{customer.owner}"
    service.http.patch(path, json={"monthly_gpu_seconds": 0.0001}).raise_for_status()
    service.finish(service.submit(http=customer))
    refusal = service.post(customer)
    assert (code(refusal), refusal.headers["x-should-retry"]) == ((429, "quota_exceeded"), "false")
    service.http.patch(path, json={"monthly_gpu_seconds": 0}).raise_for_status()
    service.finish(service.submit(http=customer))


def test_erasing_a_key_leaves_none_of_its_prompts_or_files(cluster):
    def is_on_disk(word):
        return subprocess.run(["grep", "-rqs", word, cluster.redis.folder]).returncode == 0

    cluster.redis.client.config_set("rdbcompression", "no")
    cluster.start_api(job_retention_seconds=0.3, image_retention_seconds="forever")
    cluster.start_worker()
    others = cluster.finish(cluster.submit())["output"][0]["key"]
    with cluster.client(cluster.create_key()) as http:
        owner = http.get("/v1/me").json()["id"]
        expired = cluster.submit(http=http, prompt="zebra", destination="zebra.png")
        until(lambda: http.get(f"/v1/jobs/{expired['id']}").status_code == 404)
        cluster.api.kill()
        cluster.start_api(image_retention_seconds="forever")
        picture = (cluster.settings["store"] / others).read_bytes()
        upload = http.post("/v1/files", files={"file": ("zebra.png", picture)}).json()
        cluster.finish(
            cluster.submit(http=http, prompt="zebra", images=[f"file:{upload['id']}"], group="zebra")
        )
        running = cluster.until_step(
            cluster.submit(http=http, prompt="[slow] zebra", num_inference_steps=200)
        )
        cluster.submit(http=http, prompt="zebra", images=[f"job:{running['id']}"])

    assert cluster.http.delete(f"/v1/keys/{owner}", params={"erase": "true"}).status_code == 204

    services_own = ("probes/", "journal/", "calibrations/weights/")
    left = [key for key in cluster.stored("/") if not key.startswith(services_own)]
    assert left == [others]
    redis = cluster.redis.client
    assert not [key for key in redis.scan_iter() if b"zebra" in key + (redis.dump(key) or b"")]
    assert usage(cluster.http, owner=owner)[0]["jobs"] == 4
    until(lambda: not is_on_disk(b"zebra"))
    job = cluster.submit(prompt="okapi")
    assert is_on_disk(b"okapi")
    cluster.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    until(lambda: not is_on_disk(b"okapi"))


def test_the_job_list_refuses_a_filter_that_it_would_pass_over(service):
    refusal = service.http.get("/v1/jobs?staus=failed")
    assert (code(refusal), "Did you mean status?" in refusal.text) == ((400, "unknown_field"), True)
    assert service.http.get("/v1/jobs?status=failed&status=queued").status_code == 400
    assert code(service.http.get("/v1/jobs?owner=nobody")) == (400, "key_not_found")
    assert service.http.get("/v1/jobs?owner=").status_code == 400


def test_an_operator_lists_by_label_by_time_and_across_keys(service, customer):
    def listed(**parameters):
        ids = []
        page = {"next": None}
        while True:
            more = {"cursor": page["next"]} if page["next"] else {}
            page = service.http.get("/v1/jobs", params=parameters | more | {"limit": 2}).json()
            ids += [job["id"] for job in page["data"]]
            if not page["next"]:
                return ids[::-1]

    with service.client(service.create_key("the one and only")) as named:
        jobs = [
            service.finish(service.submit(http=http)) for http in (named, None, customer, named, named, None)
        ]
    ids = [job["id"] for job in jobs]
    assert listed(owner="the one and only") == [ids[0], ids[3], ids[4]]
    assert listed(owner="*", created_after=jobs[0]["created_at"]) == ids[1:]
    assert customer.get("/v1/jobs?owner=*").status_code == 403


def test_a_private_lora_is_offered_to_its_key_alone_and_its_digest_goes_on_the_job(writer):
    with writer.client(writer.create_key()) as mine, writer.client(writer.create_key()) as other:
        name = f"private/{mine.get('/v1/me').json()['id']}/brand"
        file = writer.settings["loras"] / f"{name}.safetensors"
        file.parent.mkdir(parents=True)
        file.write_bytes((writer.settings["loras"] / "ink.safetensors").read_bytes())
        until(lambda: name in mine.get("/v1/models").json()["data"][0]["loras"])
        assert name not in other.get("/v1/models").text
        assert code(writer.post(other, loras=[{"name": name}])) == (400, "unknown_lora")
        assert name not in writer.post(other, loras=[{"name": "private/brand"}]).text
        job = writer.finish(
            until(lambda: (seen := writer.post(mine, loras=[{"name": name}])).is_success and seen).json()
        )
    assert job["run"]["loras"] == {name: hashlib.sha256(file.read_bytes()).hexdigest()}


def test_keys_come_in_pages_and_a_changed_label_is_found(service, client):
    ids = [client.create_key(f"page {number}").id for number in range(3)]
    listed, page = [], {"next": "0"}
    while page["next"]:
        page = service.http.get("/v1/keys", params={"limit": 2, "cursor": page["next"]}).json()
        assert len(page["data"]) <= 2
        listed += [key["id"] for key in page["data"]]
    everyone = client.keys()
    assert (listed[-3:], listed) == (ids, [key.id for key in everyone])
    client.change_key(ids[0], label="turned")
    assert [service.http.get(f"/v1/jobs?owner={name}").status_code for name in ("page 0", "turned")] == [
        400,
        200,
    ]


def test_chained_jobs_count_towards_the_monthly_cap_until_they_end(service, customer):
    parent = service.submit(http=customer, prompt="[slow]", num_inference_steps=200)
    edit = {"http": customer, "images": [f"job:{parent['id']}"], "num_inference_steps": 200, "n": 4}
    booked = f"inkmill:2:booked:{customer.owner}"
    backlog = service.fleet()["models"]["sandbox"]["backlog_seconds"]
    service.http.patch(f"/v1/keys/{customer.owner}", json={"monthly_gpu_seconds": 20 * backlog})
    answers = [service.post(**edit) for _ in range(12)]
    service.cancel(*(answer.json() for answer in answers if answer.is_success), parent)
    assert (answers[0].status_code, code(answers[-1])) == (202, (429, "quota_exceeded"))
    assert not service.redis.client.exists(booked)
