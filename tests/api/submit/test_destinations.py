import hashlib
import re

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
    replaced = cluster.finish(cluster.submit(destination="é b/main", seed=1))
    job = cluster.finish(cluster.submit(destination="é b/main.png", seed=2))
    clash = cluster.finish(cluster.submit(destination="é b/main.png/inner.png"), "failed")
    assert clash["error"]["code"] == "destination_taken"
    cluster.finish(cluster.submit(destination="c-2.png/inner.png"))
    cluster.finish(cluster.submit(destination="c.png", n=2), "failed")
    assert cluster.stored("c.png") == []
    until(lambda: cluster.get(replaced)["output"][0]["url"] is None)
    until(lambda: "destinations" in cluster.get(job)["output"][0]["url"] and not cluster.stored(job["id"]))
    assert hashlib.sha256(cluster.download(job)).hexdigest() == job["output"][0]["sha256"]


def test_the_later_submission_wins_though_it_ends_first_and_each_link_gives_its_own(service, tmp_path):
    parent = service.submit(prompt=f"[count]{tmp_path / 'steps'}", priority="low", num_inference_steps=200)
    older = service.submit(images=[f"job:{parent['id']}"], destination="race.png", seed=1)
    newer = service.submit(destination="race.png", seed=2, priority="high")
    (tmp_path / "steps.go").touch()
    older, newer = service.finish(older), service.finish(newer)
    assert older["finished_at"] > newer["finished_at"]
    assert service.read(older["output"][0]) == service.download(newer)
    assert hashlib.sha256(service.download(older)).hexdigest() == older["output"][0]["sha256"]


def test_a_derived_name_replaces_only_a_derived_one(service, customer):
    named = service.finish(service.submit(http=customer, destination="shoe-2.png"))
    for _ in range(2):
        pair = service.finish(service.submit(http=customer, destination="shoe.png", n=2))
        assert pair["output"][1]["key"].endswith("/shoe-2_1.png")
        assert service.read(pair["output"][1]) == service.download(pair, 1)
    assert service.read(named["output"][0]) == service.download(named)


@pytest.mark.parametrize("is_erased", [False, True])
def test_a_derived_file_moves_aside_for_a_job_that_asks_for_its_name(service, customer, is_erased):
    def made(destination, **more):
        return service.finish(service.submit(http=customer, destination=destination, **more))

    folder = f"destinations/{customer.owner}/"
    pair, bystander = made("m.png", n=2), made("m-2_1.png")
    second = service.download(pair, 1)
    if is_erased:
        customer.delete(f"/v1/jobs/{pair['id']}").raise_for_status()
    for _ in range(2):
        named = made("m-2.png")
    assert service.stored(folder) == [f"{folder}m{end}.png" for end in ("-2", "-2_1", "-2_2", "")]
    assert [service.read(job["output"][0]) for job in (named, bystander)] == [
        service.download(job) for job in (named, bystander)
    ]
    moved = {"key": pair["output"][1]["key"].replace("m-2", "m-2_2")}
    assert service.read(moved) == second
    if not is_erased:
        assert service.get(pair)["output"][1]["key"] == moved["key"]
        customer.delete(f"/v1/jobs/{pair['id']}?destinations=true").raise_for_status()
        assert service.stored(folder) == [f"{folder}m-2.png", f"{folder}m-2_1.png"]


def test_erasing_removes_only_the_destinations_that_still_hold_the_jobs_files(service, customer):
    def made(destination, **more):
        return service.finish(service.submit(http=customer, destination=destination, seed=1, **more))

    def left():
        return [key.rpartition("/")[2] for key in service.stored(f"destinations/{customer.owner}/")]

    jobs = [made("a.png", group="lot/1", n=2), made("b.png", group="lot/1")]
    later = made("a.png")
    jobs.append(service.submit(http=customer, group="lot/1", prompt="[slow]", num_inference_steps=200))
    assert customer.delete("/v1/groups/lot/1?destination=true").status_code == 400
    assert service.http.delete("/v1/groups/lot/1").status_code == 404
    assert customer.delete("/v1/groups/lot/1?destinations=true").status_code == 204
    assert (left(), customer.get("/v1/groups/lot/1").status_code) == (["a.png"], 404)
    assert [job["id"] for job in customer.get("/v1/jobs").json()["data"]] == [later["id"]]
    assert not any(service.stored(job["id"]) for job in jobs)
    customer.delete(f"/v1/jobs/{later['id']}?destinations=true").raise_for_status()
    assert left() == []


def test_nothing_that_a_caller_is_shown_names_an_input_or_an_upload(service, customer):
    picture = service.download(service.finish(service.submit()))
    upload = customer.post("/v1/files", files={"file": picture}).json()
    job = service.finish(service.submit(http=customer, images=[f"file:{upload['id']}"]))
    [first], [second] = service.stored(upload["id"]), service.stored(f"inputs/{job['id']}")
    for key in (first, second):
        assert re.search("[0-9a-f]{32}$", key)[0] not in f"{upload}{job}"
