"""Groups, chains, files, retries, usage and keys, through both clients."""

from datetime import UTC, datetime

import pytest

from harness.cluster import QUICK
from harness.waiting import until
from inkmill.client import APIError, AsyncClient, Client, verify_webhook
from tests.pipeline.pictures.forms import SCENE, saved


@pytest.fixture
def key(service):
    return service.create_key()


@pytest.fixture
def client(service, key):
    with Client(service.url, key) as client:
        yield client


def test_a_chain_in_a_group_ends_at_its_destination_with_one_webhook(service, key, client):
    name = "spring/100% #1?"
    photo = client.upload(saved(SCENE))
    drawn = client.submit(QUICK | {"images": [photo]}, group=name)
    varied = client.submit(QUICK | {"images": [drawn]}, group=name, destination="products/A17.png")
    assert client.close_group(name, webhook=f"{service.receiver.url}/lot").closed
    assert client.wait_for_group(name).counts["succeeded"] == 2
    varied = client.get(varied)
    assert (varied.group, varied.output[0].key.endswith("products/A17.png")) == (name, True)
    assert drawn.input["images"] == [photo.link]

    [call] = until(lambda: [call for call in service.receiver.calls if call.path == "/lot"])
    secret = service.client(key).get("/v1/webhooks/secret")
    assert verify_webhook(call.body, call.headers, secret.json()["secret"]).group == client.group(name)
    [used] = client.usage()
    assert (used.date, used.owner, used.outputs) == (datetime.now(UTC).date(), client.me().id, 2)
    client.delete_file(photo)
    with pytest.raises(APIError, match="no such file"):
        client.check(QUICK | {"images": [photo]})


def test_a_canceled_job_is_retried_and_its_webhook_sent_again(service, client):
    slow = QUICK | {"prompt": "[slow]", "num_inference_steps": 200}
    job = client.submit(slow, group="g", webhook=f"{service.receiver.url}/again")
    assert client.wait_for_group("g", timeout_seconds=0).unfinished == 1
    assert client.cancel_group("g").counts["canceled"] == 1
    until(lambda: client.get(job).raw["webhook"]["status"] == "delivered")
    client.resend_webhook(job)
    until(lambda: sum(call.path == "/again" for call in service.receiver.calls) == 2)
    again = client.cancel(client.retry(job))
    assert (again.id != job.id, again.input) == (True, job.input)
    assert [each.id for each in client.jobs(group="g", created_after=job.created_at).data] == [again.id]


@pytest.mark.anyio
async def test_a_key_is_made_changed_rotated_and_erased(service):
    async with AsyncClient(service.url, service.key) as operator:
        made = await operator.create_key("shop", max_running=2)
        changed = await operator.change_key(made, per_minute=0, monthly_gpu_seconds=60)
        assert (changed.max_running, changed.per_minute, changed.monthly_gpu_seconds) == (2, None, 60)
        async with AsyncClient(service.url, (await operator.rotate_key(made)).key) as customer:
            job = await customer.generate(QUICK)
        assert [each.id for each in (await operator.jobs(owner=made.id)).data] == [job.id]
        await operator.revoke_key(made, erase=True)
        assert (await operator.jobs(owner=made.id)).data == []
        assert [key.revoked_at is not None for key in await operator.keys() if key.id == made.id] == [True]
        assert [day.jobs for day in await operator.usage(owner=made.id)] == [1]
