"""No key can fill the store or Redis."""

import shutil
from types import SimpleNamespace

import pytest

from inkmill.infra.errors import Unavailable
from inkmill.infra.settings import Settings
from inkmill.infra.store import open_store


def limit(service, customer, size):
    service.http.patch(f"/v1/keys/{customer.owner}", json={"max_stored_bytes": size}).raise_for_status()


def test_uploads_and_inputs_share_a_limit_and_erasing_makes_room(service, customer):
    assert service.http.post("/v1/keys", json={"label": "new"}).json()["max_stored_bytes"] == 20 * 10**9
    picture = service.download(service.finish(service.submit()))
    limit(service, customer, 2 * len(picture))
    upload = customer.post("/v1/files", files={"file": picture}).json()
    edit = {"http": customer, "images": [f"file:{upload['id']}"]}
    job = service.finish(service.submit(**edit))
    for refusal in (customer.post("/v1/files", files={"file": b"x"}), service.post(**edit)):
        assert (refusal.status_code, "max_stored_bytes" in refusal.text) == (429, True)
    service.finish(service.submit(http=customer))
    customer.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    service.finish(service.submit(**edit))
    customer.delete(f"/v1/files/{upload['id']}").raise_for_status()
    customer.post("/v1/files", files={"file": picture}).raise_for_status()
    service.http.delete(f"/v1/keys/{customer.owner}?erase=true").raise_for_status()
    assert not service.redis.client.exists(f"inkmill:2:stored:{customer.owner}")


def test_jobs_that_are_canceled_at_once_cannot_fill_redis(puppet):
    body = {"input": {"prompt": "a"}, "metadata": {"filling": "x" * 16_000}}
    with puppet.client(puppet.create_key(max_stored_bytes=10**8)) as http:
        jobs = []
        while (answer := http.post("/v1/jobs", json=body)).is_success and len(jobs) < 100:
            jobs.append(answer.json())
            puppet.cancel(jobs[-1])
        assert (answer.status_code, 50 < len(jobs) < 63) == (429, True)
        http.delete(f"/v1/jobs/{jobs[0]['id']}").raise_for_status()
        puppet.cancel(http.post("/v1/jobs", json=body).raise_for_status().json())


@pytest.mark.parametrize(("total", "reserve"), [(10**9, 10**8), (10**12, 2 * 10**9)])
def test_a_disks_reserve_is_kept_for_outputs(tmp_path, monkeypatch, total, reserve):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=reserve + 10))
    store = open_store(Settings(store=str(tmp_path)))
    store.check_room(10)
    with pytest.raises(Unavailable, match="nearly full"):
        store.check_room(11)
