import base64
import io

import pytest
from PIL import Image

from harness.receiver import Answer, Receiver


def test_every_way_of_naming_a_picture_gives_the_same_edit(service):
    first = service.finish(service.submit(n=2, seed=1))
    picture, receiver = service.download(first, 1), service.receiver
    encoded = base64.b64encode(picture).decode()
    url = receiver.serve("/picture", picture)
    moved = receiver.serve("/moved", Answer(302, headers={"Location": "/picture"}))
    links = [
        f"job:{first['id']}/1",
        encoded,
        f"data:image/png;base64,{encoded}",
        f"{url}?token=secret",
        moved,
    ]
    edits = [service.submit(prompt="make it blue", images=[link], seed=9) for link in links]
    assert len({service.finish(edit)["output"][0]["sha256"] for edit in edits}) == 1
    labels = [edit["input"]["images"][0] for edit in edits]
    assert labels == [links[0], *[f"sha256:{first['output'][1]['sha256']}"] * 2, url, moved]


def test_an_edit_with_the_seed_that_made_its_reference_records_it(service):
    first = service.finish(service.submit(seed=5))
    edit = service.submit(images=[f"job:{first['id']}"], seed=5)
    assert (edit["input"]["reference_seeds"], edit["warnings"]) == ([5], [])


def test_an_unusable_link_is_refused_at_the_post_with_its_place(service):
    good = f"job:{service.finish(service.submit())['id']}"
    failed = service.finish(service.submit(prompt="[refuse]"), "failed")
    cases = {
        f"{good}/1": "from 0 to 0",
        f"job:{failed['id']}": "failed",
        "job:nothing": "no such job",
        "file:///picture.png": "file: URL",
        "not base64!": "base64",
        service.receiver.serve("/gone", Answer(404)): "HTTP 404",
        service.receiver.serve("/page", b"<!doctype html><html></html>"): "web page",
    }
    for link, words in cases.items():
        response = service.post(images=[good, link])
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, "input.images[1]")
        assert words in error["message"]


def test_a_small_file_of_too_many_pixels_is_refused(service):
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "png")
    assert service.post(images=[base64.b64encode(file.getvalue()).decode()]).status_code == 413


@pytest.mark.parametrize("field", ["images", "webhook"])
def test_a_private_address_that_is_not_allowed_is_never_reached(service, field):
    private = Receiver("127.0.0.2")
    response = service.post(**{field: [private.url] if field == "images" else private.url})
    private.close()
    assert (response.status_code, response.json()["error"]["code"]) == (400, "url_not_allowed")
    assert not private.calls


def test_a_request_over_its_rate_fetches_nothing(service):
    url = service.receiver.serve("/costly", service.download(service.finish(service.submit())))
    with service.client(service.create_key(per_minute=2)) as http:
        assert [service.post(http, images=[url]).status_code for _ in range(3)] == [202, 202, 429]
    assert sum(call.path == "/costly" for call in service.receiver.calls) == 2
