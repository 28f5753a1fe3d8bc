"""The real `replicate` package, pointed at a running service."""

import io
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import replicate
from PIL import Image
from replicate.exceptions import ModelError, ReplicateError

from harness.cluster import QUICK
from harness.waiting import until
from tests.pipeline.pictures.forms import SCENE, saved

MODEL = "someone/Sandbox"


def connect(cluster, key=None):
    client = replicate.Client(key or cluster.key, base_url=f"{cluster.url}/replicate")
    client.poll_interval = 0.02
    return client


@pytest.fixture
def client(service):
    return connect(service)


@pytest.mark.parametrize("model", [MODEL, f"{MODEL}:5c7d5dc6dd8b"])
def test_run_gives_files_with_the_bytes_of_the_same_job(service, client, model):
    files = client.run(model, input=QUICK | {"seed": 7, "num_outputs": 2})
    job = service.finish(service.submit(seed=7, n=2))
    assert [file.read() for file in files] == [service.download(job, index) for index in (0, 1)]


def test_a_prediction_is_made_waited_for_listed_and_downloaded_with_no_key(service, client):
    prediction = client.predictions.create(model=MODEL, input=QUICK | {"go_fast": True})
    assert (prediction.status, prediction.output) == ("starting", None)
    prediction.wait()
    assert (prediction.status, prediction.model, prediction.progress.percentage) == ("succeeded", MODEL, 1)
    assert '"go_fast" was ignored' in prediction.logs
    assert prediction.metrics["predict_time"] > 0
    [url] = client.predictions.get(prediction.id).output
    assert httpx.get(url).content == service.download(prediction.id)
    assert httpx.get(url.replace("/0.png", "/1.png")).status_code == 403
    assert client.predictions.list()[0].id == prediction.id


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"num_images": 2, "image_size": {"width": 96, "height": 64}}, {"n": 2, "width": 96, "height": 64}),
        (
            {"image_size": "landscape_4_3", "steps": 1},
            {"width": 1024, "height": 768, "num_inference_steps": 1},
        ),
        ({"guidance": 3, "negative_prompt": ""}, {"true_cfg_scale": 3, "negative_prompt": None}),
        ({"aspect_ratio": "match_input_image", "output_format": "jpg"}, {"output_format": "jpeg"}),
    ],
)
def test_the_usual_field_names_of_replicate_and_fal_are_taken(client, given, meant):
    prediction = client.predictions.create(model=MODEL, input={"prompt": "a kite", **given})
    prediction.cancel()
    assert {name: prediction.input[name] for name in meant} == meant


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"lora_weights": "someone/ink", "lora_scale": 0.8}, "lora_weights"),
        ({"enhance_prompt": True}, "enhance_prompt"),
        ({"megapixels": "0.25"}, "megapixels"),
        ({"speaker": "eric"}, "speaker"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_would_change_the_result_is_refused(client, given, name):
    with pytest.raises(ReplicateError, match=f"{name} is ") as refusal:
        client.predictions.create(model=MODEL, input=QUICK | given)
    assert refusal.value.status == 422


def test_the_defaults_that_replicates_examples_spell_out_change_nothing(service, client):
    usual = {"go_fast": True, "strength": 0.9, "lora_scale": 1, "lora_weights": "", "enhance_prompt": False}
    [file] = client.run(MODEL, input=QUICK | usual | {"seed": 7})
    assert file.read() == service.download(service.finish(service.submit(seed=7)))


def test_a_speaker_is_the_voice(puppet):
    prediction = connect(puppet).predictions.create(
        model="a/narrator", input={"text": "a", "speaker": "high"}
    )
    prediction.cancel()
    assert prediction.input["voice"] == "high"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("num_outputs", "n"),
        ("num_images", "n"),
        ("image_size", "size"),
        ("output_compression", "output_quality"),
    ],
)
def test_our_own_route_names_the_field_that_they_mean(service, theirs, ours):
    assert f"Did you mean {ours}?" in service.post(**{theirs: 1}).json()["error"]["message"]


def test_a_picture_is_edited(client):
    given = QUICK | {"image_input": [io.BytesIO(saved(SCENE))]}
    [file] = client.run(MODEL, input=given, file_encoding_strategy="base64")
    assert Image.open(io.BytesIO(file.read())).size == (64, 64)
    assert len(client.predictions.list()[0].input["images"]) == 1


def test_files_and_earlier_outputs_are_inputs_and_private_to_their_key(service, client):
    first = client.predictions.create(model=MODEL, input=QUICK | {"image": io.BytesIO(saved(SCENE))})
    first.wait()
    file = client.files.list()[0]
    assert (first.input["images"], client.files.get(file.id).size) == ([f"file:{file.id}"], len(saved(SCENE)))
    second = client.predictions.create(model=MODEL, input=QUICK | {"image": first.output[0]})
    second.wait()
    assert (second.status, second.input["images"]) == ("succeeded", [f"job:{first.id}/0"])
    with pytest.raises(ReplicateError, match="no such file"):
        connect(service, service.create_key()).run(MODEL, input=QUICK | {"image": file.urls["get"]})
    assert client.files.delete(file.id)
    with pytest.raises(ReplicateError, match="no file"):
        client.files.get(file.id)


def test_the_webhook_is_the_prediction_and_passes_their_check(service, client):
    url = f"{service.receiver.url}/replicate"
    prediction = client.predictions.create(model=MODEL, input=QUICK, webhook=url)
    [call] = until(lambda: [call for call in service.receiver.calls if call.path == "/replicate"])
    secret = client.webhooks.default.secret()
    client.webhooks.validate(headers=call.headers, body=call.body.decode(), secret=secret, tolerance=60)
    assert (call.json()["id"], call.json()["status"]) == (prediction.id, "succeeded")
    assert httpx.get(call.json()["output"][0]).content == service.download(prediction.id)


def test_refusals_reach_the_caller_with_their_cause(service, client):
    for call, status, words in [
        (lambda: client.run(MODEL, input=QUICK | {"seed": "x"}), 422, "input.seed"),
        (lambda: client.run("someone/other", input=QUICK), 404, "This server has sandbox"),
        (lambda: client.predictions.get("nothing"), 404, "no job"),
        (lambda: connect(service, "wrong").run(MODEL, input=QUICK), 401, "not valid"),
    ]:
        with pytest.raises(ReplicateError, match=words) as refusal:
            call()
        assert refusal.value.status == status


def test_a_model_and_its_version_can_be_looked_up_and_run(client):
    version = client.models.get(MODEL).latest_version
    assert "prompt" in version.openapi_schema["components"]["schemas"]["Input"]["properties"]
    prediction = client.predictions.create(version=version, input=QUICK, wait=30)
    assert (prediction.status, "Warning" in prediction.logs) == ("succeeded", False)


def test_a_wait_that_runs_out_is_not_taken_for_the_end(puppet):
    client = connect(puppet)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.run, "a/narrator", {"text": "hello"}, wait=1)
        claim = puppet.claim()
        polled = 'route="/replicate/v1/predictions/{job_id}"'
        until(lambda: polled in puppet.http.get("/metrics").text)
        claim.succeed(b"RIFF sound")
        assert running.result().read() == b"RIFF sound"

        running = threads.submit(client.run, "a/narrator", {"text": "hello"})
        puppet.claim().fail("It is hoarse.")
        with pytest.raises(ModelError, match="hoarse"):
            running.result()


def test_a_running_prediction_is_canceled(puppet):
    prediction = connect(puppet).predictions.create(model="a/narrator", input={"text": "hello"})
    claim = puppet.claim()
    prediction.reload()
    assert prediction.status == "processing"
    prediction.cancel()
    claim.give_back()
    assert (prediction.status, puppet.get(prediction.id)["status"]) == ("canceled", "canceled")


def test_a_webhook_inside_a_predictions_input_is_not_dropped_in_silence(service):
    given = {"prompt": "a", "num_inference_steps": 1, "webhook": "http://127.0.0.1:1/"}
    reply = service.http.post("/replicate/v1/predictions", json={"version": "sandbox", "input": given})
    assert "no place for webhook" in service.finish(reply.raise_for_status().json())["warnings"][-1]
