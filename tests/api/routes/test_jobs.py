import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from uuid import uuid4

import pytest
from PIL import Image

from harness.cluster import QUICK


def test_a_posted_prompt_becomes_an_rgba_png_in_the_store(service):
    response = service.post(
        width=100, exact_size=False, seed=7, metadata={"order": "Ä17", "list": [], "big": 2**70}
    )
    accepted = response.json()
    assert (response.status_code, response.headers["location"]) == (202, f"/v1/jobs/{accepted['id']}")
    assert (accepted["status"], accepted["output"], accepted["attempts"]) == ("queued", [], 0)

    job = service.finish(accepted)
    [output], data = job["output"], service.download(job)
    assert (Image.open(io.BytesIO(data)).size, data[25]) == ((96, 64), 6)
    assert (output["bytes"], output["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
    assert service.s3.client.get_object(Bucket=service.s3.bucket, Key=output["key"])["Body"].read() == data
    assert (output["seed"], job["input"]["width"], job["attempts"]) == (7, 96, 1)
    assert job["progress"] == {"step": 2, "steps": 2}
    assert job["metadata"] == {"order": "Ä17", "list": [], "big": 2**70}
    assert "floored to 96" in job["warnings"][0]
    assert job["run"]["gpu_seconds"] > 0
    times = [datetime.fromisoformat(job[f"{event}_at"]) for event in ("created", "started", "finished")]
    assert times == sorted(times)
    assert job["created_at"] == accepted["created_at"]


def test_each_of_n_outputs_is_what_its_seed_gives_alone(service):
    several = service.finish(service.submit(n=3, seed=2**62))
    alone = service.finish(service.submit(seed=2**62 + 2))
    assert [output["seed"] - 2**62 for output in several["output"]] == [0, 1, 2]
    assert service.download(several, 2) == service.download(alone)


@pytest.mark.parametrize("prefer", ["wait=60", "wait", "respond-async, Wait = 60"])
def test_prefer_wait_holds_the_post_until_the_job_ends(service, prefer):
    assert service.submit(headers={"Prefer": prefer})["status"] == "succeeded"


def test_a_running_job_shows_progress_and_a_wait_that_runs_out_returns_it(service):
    job = service.until_step(service.submit(prompt="[slow]", num_inference_steps=200))
    assert job["eta_seconds"] > 0
    assert service.get(job, wait=0.05)["status"] == "running"
    assert service.http.post(f"/v1/jobs/{job['id']}/cancel").json()["status"] == "canceled"


def test_canceling_a_job_that_has_ended_changes_nothing(service):
    job = service.finish(service.submit())
    after = service.http.post(f"/v1/jobs/{job['id']}/cancel").json()
    assert (after["status"], after["finished_at"]) == ("succeeded", job["finished_at"])


def test_deleting_a_job_erases_its_inputs_and_outputs(service):
    first = service.finish(service.submit())
    edit = service.finish(service.submit(images=[f"job:{first['id']}"]))
    assert len(service.stored(edit["id"])) == 2
    assert service.http.delete(f"/v1/jobs/{edit['id']}").status_code == 204
    assert service.http.get(f"/v1/jobs/{edit['id']}").status_code == 404
    assert (service.stored(edit["id"]), len(service.stored(first["id"]))) == ([], 1)


def test_an_idempotency_key_repeats_the_job_and_refuses_another_body(service):
    headers = {"Idempotency-Key": str(uuid4())}
    first = service.submit(headers=headers)
    reordered = json.dumps({"input": dict(reversed(QUICK.items()))}, indent=2)
    again = service.http.post("/v1/jobs", content=reordered, headers=headers).json()
    assert (again["id"], again["input"]["seed"]) == (first["id"], first["input"]["seed"])
    assert service.post(headers=headers, prompt="another").status_code == 409
    with service.client(service.create_key()) as other:
        assert service.submit(http=other, headers=headers)["id"] != first["id"]


def test_racing_requests_with_one_idempotency_key_make_one_job_and_one_copy_of_its_input(service):
    link, headers = f"job:{service.finish(service.submit())['id']}", {"Idempotency-Key": str(uuid4())}
    with ThreadPoolExecutor(6) as pool:
        [job_id] = set(pool.map(lambda _: service.submit(images=[link], headers=headers)["id"], range(6)))
    service.finish(job_id)
    assert len(service.stored(f"inputs/{job_id}")) == 1


def test_the_list_is_newest_first_in_pages_and_can_be_filtered(service):
    with service.client(service.create_key()) as http:
        ids = [service.submit(http=http, prompt="[refuse]" if n == 1 else "")["id"] for n in range(5)]
        for job_id in ids:
            service.get(job_id, wait=60)
        pages = [http.get("/v1/jobs?limit=2").json()]
        while pages[-1]["next"]:
            pages.append(http.get("/v1/jobs", params={"limit": 2, "cursor": pages[-1]["next"]}).json())
        failed = http.get("/v1/jobs?status=failed").json()
    assert [[job["id"] for job in page["data"]] for page in pages] == [ids[:2:-1], ids[2:0:-1], ids[:1]]
    assert [job["id"] for job in failed["data"]] == [ids[1]]


def test_checking_a_request_plans_it_and_queues_nothing(service):
    with service.client(service.create_key()) as http:
        plan = http.post("/v1/jobs/check", json={"input": QUICK | {"width": 100, "exact_size": False}}).json()
        assert (plan["input"]["width"], len(plan["warnings"])) == (96, 1)
        assert http.post("/v1/jobs/check", json={"input": QUICK | {"n": 0}}).status_code == 400
        assert http.get("/v1/jobs").json() == {"data": [], "next": None}


def test_a_failed_job_says_why_and_an_unexpected_error_leaks_nothing(service):
    refused = service.finish(service.submit(prompt="[refuse]"), "failed")
    assert (refused["error"]["code"], refused["output"]) == ("not_a_number", [])
    broken = service.finish(service.submit(prompt="[bug] a private wish"), "failed")
    assert broken["error"]["code"] == "internal_error"
    [event] = [each for each in service.worker.events("A fault in the worker") if each["job"] == broken["id"]]
    assert event["error"] == "KeyError"
    for text in (service.worker.log, service.api.log, json.dumps(broken["error"])):
        assert not [word for word in ("private wish", "Traceback", service.key, "Signature") if word in text]
