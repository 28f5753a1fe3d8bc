"""Jobs that wait for other jobs, uploaded files, retries and webhooks that are sent again."""

import pytest

from harness.receiver import Answer
from harness.waiting import until
from inkmill.api.submit.dependents import Dependents
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from tests.api.answers import code

LONG = {"prompt": "[slow]", "num_inference_steps": 200}


def edit_of(*jobs, **more):
    return {"prompt": "make it blue", "images": [f"job:{job['id']}" for job in jobs], "seed": 5} | more


def test_a_chain_is_three_posts_and_gives_what_waiting_for_each_would(service, tmp_path):
    first = service.submit(prompt=f"[count]{tmp_path / 'steps'}", width=96)
    second = service.submit(**edit_of(first, width=None, height=None, resolution=64))
    third = service.submit(**edit_of(first, second))
    assert (third["status"], third["queue_position"], third["eta_seconds"]) == ("queued", None, None)
    assert third["waiting_for_jobs"] == [first["id"], second["id"]]
    until(lambda: service.get(first)["status"] == "running")
    assert service.fleet()["models"]["sandbox"]["queued"] == 0
    (tmp_path / "steps.go").touch()

    third = service.finish(third)
    patient = service.finish(service.submit(**edit_of(first, second)))
    assert (third["input"], third["waiting_for_jobs"]) == (patient["input"], [])
    assert third["output"][0]["sha256"] == patient["output"][0]["sha256"]


@pytest.mark.anyio
async def test_a_job_that_has_its_copy_goes_on_though_a_late_api_finds_that_parent_erased(service, tmp_path):
    first = service.submit(prompt=f"[count]{tmp_path / 'a'}")
    other = service.submit(**edit_of(first, prompt=f"[count]{tmp_path / 'c'}"))
    child = service.submit(**edit_of(first, other))
    database = Database(service.redis.url)
    queue = JobQueue(database, Settings())
    late_replies = [[], [await queue.get(child["id"])]]

    async def late_reply(_):
        return late_replies.pop()

    (tmp_path / "a.go").touch()
    until(lambda: service.get(child)["waiting_for_jobs"] == [other["id"]])
    service.http.delete(f"/v1/jobs/{first['id']}").raise_for_status()
    queue.dependents = late_reply
    await Dependents(queue, None, None, {}).pass_on(first["id"])
    await database.close()
    (tmp_path / "c.go").touch()
    assert late_replies == []
    service.finish(child)


def test_a_failure_passes_down_a_chain_and_retries_mend_it_in_order(service):
    first = service.submit(prompt="[slow]", num_inference_steps=8)
    second = service.submit(**edit_of(first))
    third = service.submit(**edit_of(second))
    service.cancel(first)
    error = service.finish(third, "failed")["error"]
    assert (error["code"], second["id"] in error["message"]) == ("dependency_failed", True)

    retries = [service.http.post(f"/v1/jobs/{job['id']}/retry").json() for job in (first, second, third)]
    assert service.finish(retries[2])["input"]["images"] == [f"job:{retries[1]['id']}/0"]


def test_a_job_keeps_the_output_of_a_parent_that_is_erased_while_it_waits_for_another(service, tmp_path):
    quick = service.submit(prompt="[slow]", num_inference_steps=5)
    slow = service.submit(**edit_of(quick, prompt=f"[count]{tmp_path / 'steps'}"))
    both = service.submit(**edit_of(quick, slow))
    service.finish(quick)
    service.http.delete(f"/v1/jobs/{quick['id']}").raise_for_status()
    (tmp_path / "steps.go").touch()
    service.finish(both)


def test_a_waiting_job_is_checked_at_once_as_far_as_it_can_be_and_keeps_its_deadline(service, customer):
    parent = service.submit(**LONG)
    assert code(service.post(**edit_of(parent, n=0))) == (400, "invalid_input")
    assert code(service.post(images=[f"job:{parent['id']}/1"])) == (400, "unusable_job")
    assert code(service.post(customer, **edit_of(parent))) == (400, "unusable_job")
    late = service.submit(**edit_of(parent), deadline_seconds=0.1)
    assert service.finish(late, "failed")["error"]["code"] == "deadline_exceeded"
    service.cancel(parent)


def test_an_uploaded_file_serves_its_keys_jobs_until_it_is_deleted(service, customer):
    picture = service.download(service.finish(service.submit()))
    upload = customer.post("/v1/files", files={"file": ("a.png", picture)}).json()
    link = f"file:{upload['id']}"
    job = service.submit(http=customer, images=[link])
    assert (upload["bytes"], job["input"]["images"]) == (len(picture), [link])
    with service.client(service.create_key()) as other:
        assert code(service.post(other, images=[link])) == (400, "file_not_found")
        assert code(other.delete(f"/v1/files/{upload['id']}")) == (404, "file_not_found")

    assert customer.delete(f"/v1/files/{upload['id']}").status_code == 204
    assert service.stored(upload["id"]) == []
    assert code(service.post(customer, images=[link])) == (400, "file_not_found")
    job = service.finish(job)
    again = customer.post(f"/v1/jobs/{job['id']}/retry", headers={"Prefer": "wait=90"}).json()
    assert again["id"] != job["id"]
    assert (again["input"], again["output"][0]["sha256"]) == (job["input"], job["output"][0]["sha256"])


def test_uploads_have_a_rate_limit_of_their_own(service):
    with service.client(service.create_key(per_minute=1)) as http:
        assert [http.post("/v1/files", files={"file": b"x"}).status_code for _ in range(2)] == [201, 429]
        service.finish(service.submit(http=http))


def test_a_form_that_is_not_one_file_is_refused(customer):
    for form in ({"files": {"picture": b"x"}}, {"files": {"file": b""}}, {"json": {"file": "x"}}):
        assert customer.post("/v1/files", **form).json()["error"]["param"] == "file"


def test_only_an_ended_job_is_retried_and_an_idempotency_key_retries_it_once(service, customer):
    job = service.submit(metadata={"row": 1}, **LONG)
    path = f"/v1/jobs/{job['id']}/retry"
    assert code(service.http.post(path)) == (409, "job_not_ended")
    service.cancel(job)
    assert code(customer.post(path)) == (404, "job_not_found")
    first, second = (service.http.post(path, headers={"Idempotency-Key": job["id"]}).json() for _ in range(2))
    service.cancel(first)
    assert (second["id"], second["metadata"]) == (first["id"], {"row": 1})


def test_a_webhook_that_failed_is_sent_again_with_its_id(service):
    job = service.submit(webhook=service.receiver.serve("/mended", Answer(410), b""))
    until(lambda: service.get(job)["webhook"]["status"] == "failed")
    assert service.http.post(f"/v1/jobs/{job['id']}/webhook").json()["webhook"]["status"] == "pending"
    until(lambda: service.get(job)["webhook"]["status"] == "delivered")
    first, second = service.receiver.webhooks(job["id"])
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    silent = service.finish(service.submit())
    assert code(service.http.post(f"/v1/jobs/{silent['id']}/webhook")) == (409, "no_webhook")
