"""Native speech through the HTTP API, against the makers' own package."""

import base64
import io
import signal
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import soundfile
from openai import OpenAI
from safetensors.torch import load_file

from harness.cluster import Cluster
from harness.qwen_tts import ask_reference
from harness.speech_checkpoint import SENTENCE
from inkmill.pipeline.audio.formats import without_lengths
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.families.qwen3_tts.model import Qwen3Tts
from tests.pipeline.families.qwen3_tts.test_engine import speak
from tests.pipeline.forwarded.models import post, submit

CASES = {
    "a preset that ends by itself": ("preset", {"voice": "vivian"}),
    "a dialect with instructions": (
        "preset",
        {"voice": "Eric", "instructions": "Be glad.", "repetition_penalty": 2.0},
    ),
    "a designed voice": ("design", {"instructions": "A low voice.", "language": "English"}),
    "a clone with few words": ("clone", {"ref_text": "the sea"}),
    "a clone with more words than frames": ("clone", {"ref_text": SENTENCE * 3}),
    "a clone of the sound alone": ("clone", {"x_vector_only_mode": True, "language": "Chinese"}),
}
GREEDY = {"prompt": SENTENCE, "max_new_tokens": 24}
TWO_SENTENCES = ["The kite rose.", "The children ran after it."]
# A penalty below 1 keeps it to the codes that it has said, so it never comes to the end code.
LONG = {"voice": "eric", "seed": 1, "max_new_tokens": 150, "top_k": 2, "repetition_penalty": 0.5}


@pytest.fixture(scope="module")
def service(folders, tmp_path_factory):
    declared = ",".join(f"{name}=qwen3-tts:{folder}" for name, folder in folders.items())
    with Cluster(tmp_path_factory.mktemp("service"), more_models=declared, lease_seconds=2) as cluster:
        cluster.start_api()
        cluster.workers = {
            name: cluster.start_worker(family="qwen3-tts", model=folder) for name, folder in folders.items()
        }
        yield cluster


@pytest.fixture(scope="module")
def openai(service):
    with service.client(None) as http:
        yield OpenAI(base_url=f"{service.url}/v1", api_key=service.key, http_client=http, max_retries=0)


@pytest.fixture(scope="module")
def reference(folders, recording):
    orders = {"tensors": {"folder": folders["clone"]}}
    for case, (model, fields) in CASES.items():
        cloned = {"ref_audio": recording} if model == "clone" else {}
        orders[case] = {"folder": folders[model], "input": GREEDY | fields | cloned}
    voice = {"instructions": "A low voice.", "max_new_tokens": 24}
    first = designed(folders, prompt=TWO_SENTENCES[0]).codes
    continued = voice | {"prompt": TWO_SENTENCES[1], "after": [TWO_SENTENCES[0], first]}
    orders["continued"] = {"folder": folders["design"], "input": continued}
    return dict(zip(orders, ask_reference(list(orders.values())), strict=True))


def test_the_checkpoints_have_the_tensors_of_the_makers_networks(folders, reference):
    for place, shapes in reference["tensors"].items():
        stored = load_file(folders["clone"] / place / "model.safetensors")
        assert {name: list(tensor.shape) for name, tensor in stored.items()} == shapes


@pytest.mark.parametrize("case", CASES)
def test_greedy_speech_has_the_references_codes_and_waveform(service, folders, recording, reference, case):
    model, fields = CASES[case]
    fields = GREEDY | fields | {"temperature": 0}
    files = [recording.read_bytes()] if model == "clone" else []
    if files:
        fields["ref_audio"] = base64.b64encode(files[0]).decode()
    job = service.finish(submit(service, model, **fields))
    ours, _ = soundfile.read(io.BytesIO(service.download(job)))
    theirs = np.array(reference[case]["samples"])
    assert np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 0.002

    # The API does not show codes, so they come from an engine here that makes the very same sound.
    engine = Qwen3Tts(str(folders[model])).load(EngineOptions(device="cpu"))
    speech = speak(engine, files, **fields)
    assert np.array_equal(soundfile.read(io.BytesIO(speech.encode().data))[0], ours)
    assert speech.codes == reference[case]["codes"]

    cut = len(speech.codes) == GREEDY["max_new_tokens"] - 1
    assert cut != (case in ("a preset that ends by itself", "a clone with few words"))
    assert job["output"][0].get("truncated", False) == cut
    assert any("max_new_tokens" in warning for warning in job["warnings"]) == cut


def designed(folders, **fields):
    engine = Qwen3Tts(str(folders["design"])).load(EngineOptions(device="cpu"))
    return speak(engine, instructions="A low voice.", temperature=0, max_new_tokens=120, **fields)


def test_a_designed_voice_goes_on_from_the_part_before_as_the_reference_would(folders, reference):
    first, second = (designed(folders, prompt=sentence) for sentence in TWO_SENTENCES)
    assert not first.truncated
    both = designed(folders, prompt=" ".join(TWO_SENTENCES), timestamps=True).codes
    theirs = reference["continued"]["codes"]
    assert both[: len(first.codes) + len(theirs)] == first.codes + theirs
    assert theirs != second.codes[: len(theirs)]


def listen(openai, response_format, **fields):
    return openai.audio.speech.with_streaming_response.create(
        model="preset",
        voice="eric",
        input=SENTENCE,
        response_format=response_format,
        extra_body=LONG | fields,
    )


@pytest.mark.parametrize("rate", [24_000, 8000])
def test_the_first_chunk_comes_while_it_speaks_and_the_chunks_join_into_the_stored_file(
    service, openai, rate
):
    with listen(openai, "pcm", sample_rate=rate) as response:
        chunks = response.iter_bytes()
        heard = next(chunks)
        assert service.get(response.headers["x-job-id"])["status"] == "running"
        heard += b"".join(chunks)
    job = service.finish(response.headers["x-job-id"])
    assert heard == service.download(job)
    assert len(heard) == 149 * 0.08 * rate * 2
    assert job["run"]["gpu_seconds"] > 0


def test_listeners_whose_worker_dies_go_on_together_with_no_gap_and_no_repeat(service, openai, folders):
    requests = [partial(listen, openai, "wav", seed=seed, max_new_tokens=60) for seed in range(3)]
    alone = []
    for request in requests:
        with request() as response:
            alone.append(response.read())
    assert len({sound[-1000:] for sound in alone}) == 3
    with ExitStack() as stack:
        responses = [
            stack.enter_context(request()) for request in requests
        ]  # Each waits for its first audio.
        service.workers["preset"].signal(signal.SIGKILL)
        assert service.fleet()["models"]["preset"]["desired_workers"] == 1
        service.workers["preset"] = service.start_worker(family="qwen3-tts", model=folders["preset"])
        assert [response.read() for response in responses] == alone
    jobs = [service.finish(response.headers["x-job-id"]) for response in responses]
    assert jobs[0]["attempts"] == 2
    assert jobs[0]["run"]["largest_batch"] > 1
    assert without_lengths(alone[0]) == without_lengths(service.download(jobs[0]))


def test_a_watched_job_is_not_disturbed_and_has_an_estimate(service):
    job = submit(service, "preset", prompt=SENTENCE, **LONG | {"max_new_tokens": 40})
    assert job["eta_seconds"] > 0
    with service.http.stream("GET", f"/v1/jobs/{job['id']}/events") as events:
        assert "succeeded" in events.read().decode()


def test_the_api_reads_a_folders_kind_and_voices_from_its_configuration(service):
    assert "vivian, eric" in post(service, "preset", prompt="Hello.", voice="ryan").json()["error"]["message"]
    assert post(service, "design", prompt="Hello.").json()["error"]["param"] == "input.instructions"


def test_a_stream_of_events_that_reaches_its_limit_ends_normally_with_a_warning(service):
    body = {"model": "preset", "input": SENTENCE, "stream_format": "sse"} | LONG | {"max_new_tokens": 3}
    last = service.http.post("/v1/audio/speech", json=body).text.strip().splitlines()[-1]
    assert "speech.audio.done" in last
    assert "reached max_new_tokens" in last
