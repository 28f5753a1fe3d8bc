import hashlib

import pytest

from harness.waiting import until


def test_outputs_go_under_the_keys_own_folder_with_numbers_and_outlive_their_job(service, customer):
    job = service.finish(service.submit(http=customer, destination="products/A 17#é/main.jpg", n=2))
    folder = f"destinations/{customer.owner}/products/A 17#é/"
    assert service.stored(folder) == [f"{folder}main-2.jpg", f"{folder}main.jpg"]
    assert job["output"][1]["key"].endswith(f"{folder}main-2.jpg")
    assert job["output"][0]["content_type"] == "image/jpeg"
    assert hashlib.sha256(service.download(job, 1)).hexdigest() == job["output"][1]["sha256"]
    assert not service.stored(".staged")
    customer.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    assert len(service.stored(folder)) == 2


@pytest.mark.parametrize(
    "destination",
    ["../other/a.png", "/a.png", "a/./b.png", "a\\b.png", "a/", "a\0.png", "page.html", "x" * 300 + ".png"],
)
def test_a_destination_cannot_leave_its_folder_or_pose_as_another_type(service, destination):
    refusal = service.post(destination=destination)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "destination")


def test_in_a_folder_a_destination_is_replaced_never_expires_and_a_clash_fails_only_its_job(cluster):
    cluster.start_api(image_retention_seconds=0.2, sweep_seconds=0.2)
    cluster.start_worker()
    assert cluster.post(destination="a.png", output_format="webp").status_code == 400
    cluster.finish(cluster.submit(destination="é b/main", seed=1))
    job = cluster.finish(cluster.submit(destination="é b/main.png", seed=2))
    clash = cluster.finish(cluster.submit(destination="é b/main.png/inner.png"), "failed")
    assert clash["error"]["code"] == "destination_taken"
    until(lambda: not cluster.stored(job["id"]))
    assert hashlib.sha256(cluster.download(job)).hexdigest() == job["output"][0]["sha256"]
