import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx
import numpy as np
import openai
import pytest
from PIL import Image

from harness.waiting import until
from tests.pipeline.pictures.forms import SCENE, decoded, saved

SIZED = {"seed": 3, "num_inference_steps": 2}
QUICK = SIZED | {"resolution": 64}
# Over a megabyte as a data URL, which is where form parsers stop by default.
LARGE = saved(np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def picture(image):
    return base64.b64decode(image.b64_json)


def native(service, **fields):
    return service.download(
        service.finish(service.submit(**QUICK | {"width": None, "height": None} | fields))
    )


def latest(service, prompt):
    return [job for job in service.http.get("/v1/jobs").json()["data"] if job["input"]["prompt"] == prompt]


@pytest.fixture(scope="module")
def expected_edit(service):
    return native(service, prompt="make it blue", images=[data_url(LARGE), data_url(saved(SCENE))])


def test_a_generation_is_the_same_job_as_a_native_one(service, sdk):
    answer = sdk.images.generate(
        model="gpt-image-1", prompt="a red star", size="96x64", n=2, extra_body=SIZED
    )
    assert picture(answer.data[1]) == native(service, prompt="a red star", size="96x64", seed=4)
    assert (answer.seed, answer.size, answer.warnings, answer.data[0].url) == (3, "96x64", [], None)
    assert service.get(answer.job_id)["status"] == "succeeded"


def test_only_the_form_that_was_asked_for_comes_back(sdk):
    answer = sdk.images.generate(prompt="", response_format="url", output_format="JPG", extra_body=QUICK)
    assert (answer.data[0].b64_json, answer.output_format) == (None, "jpeg")
    assert Image.open(io.BytesIO(httpx.get(answer.data[0].url).content)).format == "JPEG"


def test_harmless_fields_that_the_model_lacks_only_warn(service, sdk):
    extra = QUICK | {"priority": "high"}
    answer = sdk.images.generate(
        prompt="auto", size="auto", quality="hd", moderation="auto", user="u1", extra_body=extra
    )
    assert answer.warnings == ['"quality" was ignored: this model has no such field.']
    job = service.get(answer.job_id)
    assert (job["input"]["prompt"], job["priority"], job["metadata"]) == ("auto", "high", {"user": "u1"})


@pytest.mark.parametrize(("also", "scale", "warnings"), [({}, 3, 0), ({"true_cfg_scale": 5}, 5, 1)])
def test_vllm_omnis_names_work_and_true_cfg_scale_wins(service, sdk, also, scale, warnings):
    theirs = {"guidance_scale": 3, "num_outputs_per_prompt": 2, "negative_prompt": "blur"}
    answer = sdk.images.generate(prompt="a red star", extra_body=QUICK | theirs | also)
    assert service.get(answer.job_id)["input"]["true_cfg_scale"] == scale
    assert (len(answer.data), len(answer.warnings)) == (2, warnings)


def test_an_edit_takes_files_whatever_they_are_called(service, sdk, expected_edit):
    files = [("a.jpg", LARGE, "image/jpeg"), ("b.bin", saved(SCENE, "BMP"), "text/plain")]
    answer = sdk.images.edit(
        image=files, prompt="make it blue", extra_body=QUICK | {"metadata": {"order": "A17"}}
    )
    assert picture(answer.data[0]) == expected_edit
    assert service.get(answer.job_id)["metadata"] == {"order": "A17"}


def test_an_edit_takes_image_urls_from_the_sdk(sdk, expected_edit):
    images = [{"image_url": data_url(LARGE)}, {"image_url": data_url(saved(SCENE))}]
    assert (
        picture(sdk.images.edit(images=images, prompt="make it blue", extra_body=QUICK).data[0])
        == expected_edit
    )


@pytest.mark.parametrize("part", ["images[][image_url]", "url", "url[]", "image", None])
def test_an_edit_takes_urls_as_text_parts_or_as_json(service, expected_edit, part):
    urls = [data_url(LARGE), service.receiver.serve("/scene.png", saved(SCENE))]
    fields = QUICK | {"prompt": "make it blue"}
    if part:
        parts = [
            (name, (None, str(value))) for name, value in [*fields.items(), *((part, url) for url in urls)]
        ]
        answer = service.http.post("/v1/images/edits", files=parts)
    else:
        answer = service.http.post(
            "/v1/images/edits", json=fields | {"images": [{"image_url": u} for u in urls]}
        )
    assert base64.b64decode(answer.json()["data"][0]["b64_json"]) == expected_edit


def test_open_webuis_requests_are_served(service):
    fields = {
        "model": "dall-e-2",
        "prompt": "a red star",
        "n": 1,
        "size": "64x64",
        "response_format": "b64_json",
    }
    made = service.http.post("/v1/images/generations?api-version=1", json=fields | SIZED).json()
    file = ("f.png", base64.b64decode(made["data"][0]["b64_json"]), "image/png")
    edit = service.http.post(
        "/v1/images/edits", data=fields | {"background": "auto"}, files={"image": file}
    ).json()
    assert decoded(base64.b64decode(edit["data"][0]["b64_json"])).shape == (64, 64, 4)
    assert (made["warnings"], "url" in edit["data"][0]) == ([], False)


def test_litellms_edit_is_served(service, expected_edit):
    files = [("image[]", ("image.png", data, "image/png")) for data in (LARGE, saved(SCENE))]
    fields = QUICK | {"model": "sandbox", "prompt": "make it blue"}
    answer = service.http.post("/v1/images/edits", data=fields, files=files)
    assert base64.b64decode(answer.json()["data"][0]["b64_json"]) == expected_edit


def test_a_stream_carries_partial_images_and_then_the_result(service, sdk):
    extra = QUICK | {"num_inference_steps": 20}
    *partials, last = sdk.images.generate(
        prompt="[slow] star", stream=True, partial_images=1, extra_body=extra
    )
    assert [(each.type, each.partial_image_index) for each in partials] == [
        ("image_generation.partial_image", 0)
    ]
    assert picture(partials[0]).startswith(b"\x89PNG")
    assert (last.type, picture(last)) == ("image_generation.completed", service.download(last.job_id))
    for each in (*partials, last):
        type(each).model_validate(each.to_dict())


@pytest.mark.anyio
async def test_the_async_client_generates_and_streams_an_edit(service, expected_edit):
    async with openai.AsyncOpenAI(base_url=f"{service.url}/v1", api_key=service.key) as sdk:
        made = await sdk.images.generate(prompt="a red star", extra_body=QUICK)
        stream = await sdk.images.edit(
            image=[LARGE, saved(SCENE)], prompt="make it blue", stream=True, extra_body=QUICK
        )
        assert [(each.type, picture(each)) async for each in stream] == [
            ("image_edit.completed", expected_edit)
        ]
        assert [model.id async for model in sdk.models.list()] == ["sandbox"]
    assert picture(made.data[0]) == native(service, prompt="a red star")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"n": 99}, "n", "n is 99"),
        ({"size": "big"}, "size", 'size is "big"'),
        ({"model": "flux"}, "model", "sandbox"),
        ({"response_format": "file"}, "response_format", "b64_json"),
        ({"images": [{"file_id": "file-1"}]}, "images[0]", "no such file"),
        ({"extra_body": {"lora_weights": "ink"}}, "lora_weights", "Did you mean loras?"),
        ({"extra_body": {"negativ_prompt": "blur"}}, "negativ_prompt", "Did you mean negative_prompt?"),
        ({"style": "anime"}, "style", "no such field"),
        ({"extra_body": {"steps": 3, "num_inference_steps": 2}}, "steps", "differ"),
        ({"image": [saved(SCENE), b"%PDF-1.7"]}, "images[1]", "images[1] is a PDF"),
        ({"images": []}, "image", "image is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field_as_the_caller_wrote_it(sdk, fields, param, words):
    route = sdk.images.edit if "image" in fields or "images" in fields else sdk.images.generate
    with pytest.raises(openai.BadRequestError) as refusal:
        route(prompt="a red star", **fields)
    assert refusal.value.param == param
    assert words in refusal.value.body["message"]
    assert "input." not in refusal.value.body["message"]


@pytest.mark.parametrize(
    "body", ["[]", '{"prompt": "a", "extra_body": 3}', '{"prompt": "a", "model": {}}', "{}"]
)
@pytest.mark.parametrize("route", ["images/generations", "images/edits", "chat/completions"])
def test_a_body_of_the_wrong_shape_is_a_400(service, route, body):
    assert service.http.post(f"/v1/{route}", content=body).status_code == 400


def test_a_broken_form_is_a_400_and_a_stranger_a_401(service):
    broken = {"content": b"--x\r\nnonsense", "headers": {"content-type": "multipart/form-data; boundary=y"}}
    assert service.http.post("/v1/images/edits", **broken).status_code == 400
    with service.client("wrong") as stranger:
        assert stranger.post("/v1/images/edits", **broken).status_code == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_job_is_an_error_that_the_sdk_does_not_retry(service, sdk, stream):
    prompt = f"[refuse] {stream}"
    with pytest.raises(openai.APIError, match="NaN"):
        list(sdk.images.generate(prompt=prompt, stream=stream, extra_body=QUICK))
    assert len(latest(service, prompt)) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("headers", "status"), [({}, "canceled"), ({"Idempotency-Key": "k"}, "succeeded")])
def test_hanging_up_cancels_the_job_unless_a_retry_could_find_it(service, stream, headers, status):
    prompt = f"[slow] {stream} {status}"
    body = json.dumps(
        QUICK | {"prompt": prompt, "stream": stream, "num_inference_steps": 6 if headers else 200}
    )
    connection = HTTPConnection("127.0.0.1", service.port)
    headers = {"Authorization": f"Bearer {service.key}"} | dict.fromkeys(headers, prompt)
    connection.request("POST", "/v1/images/generations", body, headers)
    [job] = until(lambda: latest(service, prompt))
    connection.close()
    assert service.get(job, wait=30)["status"] == status


def test_a_server_that_stops_cancels_the_job_and_invites_a_retry(cluster):
    api = cluster.start_api()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cluster.http.post, "/v1/images/generations", json={"prompt": "a"})
        [job] = until(lambda: latest(cluster, "a"))
        api.terminate()
        answer = waiting.result()
    assert (answer.status_code, answer.headers.get("x-should-retry")) == (503, None)
    api.wait()
    cluster.start_api()
    assert cluster.get(job)["status"] == "canceled"


def test_a_call_survives_the_death_of_its_worker(cluster):
    cluster.settings["lease_seconds"] = 2
    cluster.start_api()
    doomed = cluster.start_worker()
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=cluster.key, max_retries=0) as sdk:
        stream = sdk.images.generate(
            prompt="[slow]", stream=True, extra_body=QUICK | {"num_inference_steps": 10}
        )
        with ThreadPoolExecutor() as pool:
            [job] = latest(cluster, "[slow]")
            blocking = pool.submit(sdk.images.generate, prompt="[slow] too", extra_body=QUICK)
            cluster.until_step(job)
            doomed.kill()
            cluster.start_worker()
            assert picture(blocking.result().data[0]) == cluster.download(blocking.result().job_id)
        assert [picture(each) for each in stream] == [cluster.download(job)]
    assert cluster.get(job)["attempts"] == 2


def test_a_file_with_no_filename_is_still_a_file(service):
    parts = {"image": (None, LARGE), "prompt": (None, "make it blue")}
    answer = service.http.post("/v1/images/edits", files=parts, data=QUICK).json()
    assert service.download(answer["job_id"]) == native(
        service, prompt="make it blue", images=[data_url(LARGE)]
    )


def test_output_compression_is_the_quality(service, sdk):
    answer = sdk.images.generate(prompt="a", output_format="jpeg", output_compression=40, extra_body=QUICK)
    assert (service.get(answer.job_id)["input"]["output_quality"], answer.warnings) == (40, [])


@pytest.mark.parametrize(("route", "name"), [("/v1/files", "file"), ("/replicate/v1/files", "content")])
def test_an_upload_with_no_filename_is_kept_whole(service, route, name):
    upload = service.http.post(route, files={name: (None, LARGE)}).json()
    job = service.finish(service.submit(images=[f"file:{upload['id']}"]))
    same = service.finish(service.submit(images=[data_url(LARGE)], seed=job["input"]["seed"]))
    assert service.download(job) == service.download(same)
