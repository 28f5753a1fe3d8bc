"""Which of several models takes a request that names none, or one of OpenAI's."""

import pytest

from harness.cluster import Cluster
from harness.random_qwen_image import make_checkpoint
from harness.sounds import wav
from tests.api.openai.test_images import data_url
from tests.pipeline.pictures.forms import SCENE, saved

PHOTO = data_url(saved(SCENE))
WORDS = {"role": "user", "content": "blue"}
PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PHOTO}}]}
DRAWN = {"role": "assistant", "content": f"![image]({PHOTO})"}
OTHERS = (
    "edit=qwen-image-edit:Qwen/Qwen-Image-Edit-2511",
    "preset=qwen3-tts:Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice",
    "clone=qwen3-tts:Qwen/Qwen3-TTS-12Hz-1.7B-Base",
)


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """An API with no worker. Its first model cannot edit."""
    folder = tmp_path_factory.mktemp("several")
    first = {"model": make_checkpoint(folder / "draw"), "model_name": "draw"}
    with Cluster(folder, **first, more_models=",".join(OTHERS)) as cluster:
        cluster.start_api()
        yield cluster


@pytest.mark.parametrize(
    ("route", "body", "model"),
    [
        ("images/generations", {"prompt": "a"}, "draw"),
        ("images/edits", {"prompt": "a", "image": PHOTO}, "edit"),
        ("images/edits", {"prompt": "a", "image": PHOTO, "model": "gpt-image-1"}, "edit"),
        ("chat/completions", {"messages": [WORDS]}, "draw"),
        ("chat/completions", {"messages": [PICTURE]}, "edit"),
        ("chat/completions", {"messages": [WORDS, DRAWN, WORDS]}, "edit"),
        ("audio/speech", {"input": "a", "model": "tts-1"}, "preset"),
        ("audio/speech", {"input": "a", "ref_audio": data_url(wav(0, seconds=2)), "ref_text": "b"}, "clone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_first_model_that_can_do_the_job_gets_it(several, route, body, model):
    with several.client(several.create_key()) as http:
        with http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
        assert [job["model"] for job in http.get("/v1/jobs").json()["data"]] == [model]


def test_a_fault_is_explained_by_the_model_that_would_do_the_job(several):
    reply = several.http.post("/v1/images/edits", json={"prompt": "a", "image": PHOTO, "n": 99})
    assert reply.json()["error"]["param"] == "n"


def test_a_follow_up_is_refused_by_a_named_model_that_cannot_edit(several):
    reply = several.http.post(
        "/v1/chat/completions", json={"model": "draw", "messages": [WORDS, DRAWN, WORDS]}
    )
    assert reply.json()["error"]["param"] == "messages[1]"
