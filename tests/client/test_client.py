import asyncio
import inspect
import io
import os
import subprocess
import sys
from dataclasses import replace

import httpx
import numpy as np
import pytest
from PIL import Image

from harness.cluster import QUICK
from harness.omni import Omni
from harness.ports import free_port
from harness.waiting import until
from inkmill.client import (
    APIError,
    AsyncClient,
    Client,
    InkmillError,
    InvalidWebhook,
    Job,
    JobFailed,
    Preview,
    Progress,
    Unreachable,
    WaitTimeout,
    verify_webhook,
)
from tests.pipeline.pictures.forms import SCENE, form, saved

EDIT = QUICK | {"prompt": "make it blue", "resolution": 64, "seed": 1}
SLOW = QUICK | {"prompt": "[slow] a red circle", "num_inference_steps": 12}


def with_hook(service, hook):
    """A client whose every answer first passes through `hook`, which may break it."""
    return Client(service.url, service.key, http=httpx.Client(event_hooks={"response": [hook]}))


def test_importing_the_client_loads_none_of_the_services_libraries():
    heavy = "{'torch', 'numpy', 'PIL', 'pydantic', 'fastapi', 'redis', 'boto3'}"
    program = f"import sys, inkmill.client; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_both_clients_have_the_same_methods_and_parameters():
    def surface(kind):
        methods = {name: each for name, each in vars(kind).items() if not name.startswith("_")}
        return {
            name.replace("aclose", "close"): inspect.signature(it).parameters for name, it in methods.items()
        }

    assert surface(AsyncClient) == surface(Client)


def test_a_job_is_generated_saved_listed_and_deleted(service, client, tmp_path):
    job = client.generate(QUICK | {"n": 2, "seed": 9}, metadata={"order": "A17"}, priority="high")
    assert ([output.seed for output in job.output], job.metadata) == ([9, 10], {"order": "A17"})
    assert job.finished_at > job.created_at
    assert client.save(job, tmp_path / "new/kite.png") == [
        tmp_path / "new/kite.png",
        tmp_path / "new/kite-2.png",
    ]
    assert (tmp_path / "new/kite-2.png").read_bytes() == service.download(job.id, 1)
    assert client.save(job.id, tmp_path)[0] == tmp_path / f"{job.id}.png"
    assert client.jobs(status="succeeded", limit=1).data[0].id == job.id
    client.delete(job)
    with pytest.raises(APIError) as refusal:
        client.get(job)
    assert (refusal.value.status, refusal.value.code) == (404, "job_not_found")


def test_a_reference_may_be_a_path_bytes_a_file_or_a_pil_image(client, tmp_path):
    path = tmp_path / "scene.png"
    path.write_bytes(saved(SCENE))
    odd = ("PNG in orientation 6", "CMYK TIFF", "TIFF in orientation 7")
    opened = [Image.open(io.BytesIO(form(name)[0])) for name in odd]
    ways = [
        [path],
        [str(path)],
        path,
        [saved(SCENE)],
        (io.BytesIO(saved(SCENE)),),
        *([image] for image in opened),
    ]
    assert len({client.generate(EDIT | {"images": way}).output[0].sha256 for way in ways}) == 1


def test_a_prompt_that_names_a_file_stays_text(client):
    assert client.check(__file__).input["prompt"] == __file__


def test_numpys_numbers_are_numbers(client):
    plan = client.check({"prompt": "a", "seed": np.int64(2**62 + 1), "true_cfg_scale": np.float32(1.5)})
    assert (plan.input["seed"], plan.input["true_cfg_scale"]) == (2**62 + 1, 1.5)


@pytest.mark.parametrize("url", ["http://127.0.0.1:80a", "127.0.0.1:99999", "http://", "ftp://127.0.0.1"])
def test_an_address_that_is_none_is_named(url):
    with pytest.raises(InkmillError, match=f"address is '{url}'"):
        Client(url)


def test_a_pipe_is_written_to_under_its_own_name(service, client, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    job = client.generate(QUICK)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert (client.save(job, pipe), reader.read()) == ([pipe], service.download(job.id))


def test_a_model_that_a_worker_brings_does_not_displace_the_default(cluster):
    omni = Omni("maker/any").start()
    cluster.start_api()
    cluster.start_worker(family="openai-image", model="maker/any", upstream=omni.url)
    with Client(cluster.url, cluster.key) as client:
        until(lambda: len(client.models()) == 2)
        assert client.model().id == client.check(EDIT | {"images": [saved(SCENE)]}).model == "sandbox"
    omni.stop()


def test_an_earlier_output_is_referred_to_and_not_uploaded(client):
    first = client.generate(QUICK | {"n": 2})
    plan = client.check(EDIT | {"images": [first, first.output[1]]})
    assert plan.input["images"] == [f"job:{first.id}/0", f"job:{first.id}/1"]


def test_refusals_failures_and_timeouts_are_told_apart(client):
    with pytest.raises(APIError, match="Did you mean seed") as refusal:
        client.submit(QUICK | {"sead": 1})
    assert (refusal.value.status, refusal.value.param) == (400, "input.sead")
    with pytest.raises(JobFailed, match="NaN"):
        client.generate(QUICK | {"prompt": "[refuse]"})
    with pytest.raises(WaitTimeout) as timeout:
        client.generate(SLOW | {"num_inference_steps": 200}, timeout_seconds=0.1)
    assert client.cancel(timeout.value.job).status == "canceled"
    with Client(f"127.0.0.1:{free_port()}", retry_seconds=0.3) as lost, pytest.raises(Unreachable):
        lost.models()


def test_a_submission_whose_answer_is_lost_still_makes_one_job(service):
    ids = []

    def lose_the_first_two(response):
        response.read()
        ids.append(response.json()["id"])
        if len(ids) == 1:
            raise httpx.ReadError("connection reset", request=response.request)
        response.status_code = 502 if len(ids) == 2 else response.status_code

    with with_hook(service, lose_the_first_two) as client:
        job = client.submit(QUICK)
    assert ids == [service.finish(job.id)["id"]] * 3


def test_watching_rejoins_a_stream_that_is_cut(service):
    streams = []

    def cut_the_first_stream(response):
        if response.url.path.endswith("/events"):
            streams.append(response)
            if len(streams) == 1:
                response.iter_bytes = lambda: iter([b'event: progress\ndata: {"sta'])

    with with_hook(service, cut_the_first_stream) as client:
        events = list(client.watch(client.submit(SLOW)))
    assert len(streams) == 2
    assert {type(event) for event in events[:-1]} == {Progress, Preview}
    assert events[-1].status == "succeeded"


def test_watching_outlasts_a_restart_of_the_api(cluster):
    api = cluster.start_api()
    with Client(cluster.url, cluster.key) as client:
        job = client.submit(QUICK)
        events = client.watch(job)
        assert next(events).waiting_for_worker
        api.kill()
        cluster.start_api()
        client.cancel(job)
        assert list(events)[-1].status == "canceled"


def test_a_download_sends_no_key_renews_a_dead_link_and_checks_the_bytes(service):
    fetches = []
    with with_hook(service, lambda response: fetches.append(response.request)) as client:
        [output] = client.generate(QUICK).output
        assert client.download(replace(output, url=f"{output.url}0")) == service.download(output.job_id)
        with pytest.raises(Unreachable, match="checksum"):
            client.download(replace(output, url=service.receiver.serve("/other.png", b"other")))
    keyed = {request.url.port for request in fetches if "authorization" in request.headers}
    assert keyed == {service.port}


def test_a_real_webhook_is_verified_and_a_changed_one_is_not(service, client):
    job = client.generate(QUICK, webhook=f"{service.receiver.url}/hook")
    [call] = until(lambda: service.receiver.webhooks(job.id))
    secret = service.http.get("/v1/webhooks/secret").json()["secret"]
    webhook = verify_webhook(call.body, {name.title(): value for name, value in call.headers.items()}, secret)
    assert (webhook.type, webhook.job.output[0].sha256) == ("job.succeeded", job.output[0].sha256)
    malformed = call.headers | {"webhook-signature": "nonsense"}
    for body, headers in ((call.body + b" ", call.headers), (call.body, {}), (call.body, malformed)):
        with pytest.raises(InvalidWebhook):
            verify_webhook(body, headers, secret)


@pytest.mark.anyio
async def test_the_async_client_runs_jobs_side_by_side(service, tmp_path, monkeypatch):
    monkeypatch.setenv("INKMILL_URL", f"{service.url}/v1/")
    monkeypatch.setenv("INKMILL_API_KEY", service.key)
    async with AsyncClient() as client:
        jobs = await asyncio.gather(*(client.generate(QUICK | {"seed": seed}) for seed in range(3)))
        edit = await client.submit(EDIT | {"images": [jobs[0]]})
        events = [event async for event in client.watch(edit, previews=False)]
        [path] = await client.save(edit, tmp_path / "edit")
        assert (await client.cancel(await client.submit(SLOW))).status == "canceled"
    assert [job.output[0].seed for job in jobs] == [0, 1, 2]
    assert isinstance(events[-1], Job)
    assert (path.name, path.read_bytes()) == ("edit.png", service.download(edit.id))
