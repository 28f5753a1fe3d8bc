import pytest
from standardwebhooks import Webhook

from harness.waiting import until
from tests.api.answers import code

LONG = {"prompt": "[slow]", "num_inference_steps": 200}
NO_JOBS = dict.fromkeys(("queued", "running", "succeeded", "failed", "canceled"), 0)


def test_a_closed_group_sends_one_signed_webhook_when_its_last_job_ends(service, customer):
    name = "spring/été 1"
    done = service.finish(service.submit(http=customer, group=name))
    service.finish(service.submit(http=customer, group=name, prompt="[refuse]"), "failed")
    last = service.until_step(service.submit(http=customer, group=name, **LONG))
    customer.delete(f"/v1/jobs/{done['id']}").raise_for_status()
    body = {"webhook": f"{service.receiver.url}/{customer.owner}"}
    for _ in range(2):
        group = customer.post(f"/v1/groups/{name}/close", json=body).json()
        assert (group["name"], group["closed"], group["ended"]) == (name, True, False)
    assert group["counts"] == NO_JOBS | {"running": 1, "succeeded": 1, "failed": 1}
    assert code(service.post(customer, group=name)) == (409, "group_closed")
    assert code(customer.post(f"/v1/groups/{name}/close", json={"webhook": service.receiver.url}))[0] == 409

    service.cancel(last)
    until(lambda: customer.get(f"/v1/groups/{name}").json()["webhook"]["status"] == "delivered")
    [call] = [call for call in service.receiver.calls if call.path == f"/{customer.owner}"]
    event = Webhook(customer.get("/v1/webhooks/secret").json()["secret"]).verify(call.body, call.headers)
    assert (event["type"], event["data"]["ended"]) == ("group.ended", True)
    assert event["data"]["counts"] == NO_JOBS | {"canceled": 1, "succeeded": 1, "failed": 1}


def test_canceling_a_group_cancels_its_chains_and_no_other_keys_jobs(service, customer):
    first = service.submit(http=customer, group="lot", **LONG)
    for _ in range(110):
        service.submit(http=customer, group="lot", images=[f"job:{first['id']}"])
    namesake = service.submit(group="lot")
    group = customer.post("/v1/groups/lot/cancel").json()
    assert (group["counts"], group["closed"]) == (NO_JOBS | {"canceled": 111}, False)
    service.finish(namesake)
    assert customer.post("/v1/groups/lot/close").json()["ended"]


def test_a_group_is_private_to_its_key(service, customer):
    job = service.finish(service.submit(http=customer, group="mine"))
    service.finish(service.submit(http=customer))
    listed = customer.get("/v1/jobs", params={"group": "mine", "status": "succeeded"}).json()["data"]
    assert [(each["id"], each["group"], each["owner"]) for each in listed] == [
        (job["id"], "mine", customer.owner)
    ]
    with service.client(service.create_key()) as other:
        assert code(other.get("/v1/groups/mine")) == (404, "group_not_found")
        assert code(other.post("/v1/groups/mine/cancel", params={"owner": customer.owner}))[0] == 403
    assert (
        service.http.get("/v1/groups/mine", params={"owner": customer.owner}).json()["counts"]["succeeded"]
        == 1
    )


@pytest.mark.parametrize("name", ["", " a", "a\n", "a//b", "..", "x" * 201, 7])
def test_a_name_that_no_url_could_carry_is_refused(service, name):
    refusal = service.post(group=name)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "group")
