"""Checks the forwarded families against vLLM-Omni's own routes.

It is outside the default suite, since it installs 2 GB and takes minutes. Run it with
`pytest tests/pipeline/forwarded/check_real_omni.py`.
"""

import base64
import io
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import soundfile
import yaml

from harness import real_omni, speech_checkpoint
from harness.cluster import Cluster, clean_environment
from harness.overlays import overlay
from harness.ports import free_port
from harness.random_checkpoint import write_configuration
from harness.small_checkpoint import small_shape
from harness.waiting import until
from tests.deploy.files import DEPLOY
from tests.pipeline.forwarded.models import opened, picture, recording, submit

pytestmark = pytest.mark.timeout(1800)
CHAT = (
    "{% for turn in messages %}{{ turn.role }}: {% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("front")) as cluster:
        cluster.start_api()
        yield cluster


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """A configuration and a processor, which vLLM needs in order to turn messages into tokens."""
    source = write_configuration(tmp_path_factory.mktemp("source"), small_shape())
    folder = shutil.copytree(source / "processor", source / "language")
    config = json.loads((source / "text_encoder/config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"architectures": ["Qwen3VLForConditionalGeneration"]})
    )
    (folder / "chat_template.jinja").write_text(CHAT)
    return folder


class Served:
    def __init__(self, url, notes):
        self.url = url
        self._notes = notes

    @property
    def notes(self):
        """What has reached the engine."""
        return [json.loads(line) for line in self._notes.read_text().splitlines()]


@contextmanager
def serving(front, language_model, name, family, source, folder, *flags):
    """Start the real server for the configuration in `folder`, and a worker that forwards to it."""
    pins = Path(real_omni.__file__).with_suffix(".txt").read_text().splitlines()[1:]
    port = free_port()
    (folder / "notes").touch()
    environment = clean_environment() | {
        "PYTHONPATH": str(overlay("vllm-omni", *pins)),
        "LANGUAGE_MODEL": str(language_model),
        "ENGINE_NOTES": str(folder / "notes"),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "SPEAKER_SAMPLES_DIR": str(folder / "speakers"),
    }
    where = ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={source}"]
    command = [sys.executable, "-P", real_omni.__file__, folder, "--omni", *flags, *where]
    url = f"http://127.0.0.1:{port}/v1"

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/models", trust_env=False).is_success

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        until(lambda: server.poll() is not None or answers(), 600)
        assert server.poll() is None, (folder / "log").read_text()[-5000:]
        front.start_worker(family=family, model=source, model_name=name, upstream=url, upstream_jobs=1)
        until(lambda: name in [card["id"] for card in front.http.get("/v1/models").json()["data"]])
        yield Served(url, folder / "notes")
    finally:
        server.kill()
        server.wait()


class TestHunyuan:
    @pytest.fixture(scope="class")
    @classmethod
    def omni(cls, front, language_model, tmp_path_factory):
        """Started with the Compose file's own flags and layout."""
        folder = tmp_path_factory.mktemp("hunyuan")
        config = {"model_type": "hunyuan_image_3_moe", "architectures": ["HunyuanImage3ForCausalMM"]}
        (folder / "config.json").write_text(json.dumps(config))
        text = (DEPLOY / "compose.hunyuan-image.yaml").read_text().replace("!reset", "")
        source, *flags = yaml.safe_load(text)["services"]["hunyuan-image"]["command"]
        flags = [flag.replace("/layout.yaml", str(DEPLOY / "hunyuan-image-layout.yaml")) for flag in flags]
        with serving(front, language_model, "hunyuan", "hunyuan-image-3.0", source, folder, *flags) as served:
            yield served

    def test_text_to_image(self, front, omni):
        fields = {"size": "64x96", "seed": 9, "num_inference_steps": 7, "guidance_scale": 2.5}
        job = front.finish(submit(front, "hunyuan", prompt="a kite", **fields))
        drawn = opened(front, job)
        assert (drawn.size, drawn.getpixel((0, 0))) == ((64, 96), (9, 100, 200, 255))
        drawing_stage = omni.notes[-1]["stages"][1]
        assert (drawing_stage["num_inference_steps"], drawing_stage["guidance_scale"]) == (7, 2.5)

    def test_editing(self, front, omni):
        job = submit(front, "hunyuan", prompt="add a kite", images=[picture()] * 3, system_prompt="Be brief.")
        job = front.finish(job)
        assert job["text"] == "".join(real_omni.THOUGHTS)
        assert (job["output"][0]["revised_prompt"], omni.notes[-1]["pictures"]) == ("A red kite.", 3)

    @pytest.mark.parametrize("pictures", [0, 2], ids=["text to text", "image to text"])
    def test_a_text_answer(self, front, omni, pictures):
        history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        fields = {"output": "text", "history": history, "max_tokens": 33, "seed": 4}
        job = front.finish(submit(front, "hunyuan", prompt="What?", images=[picture()] * pictures, **fields))
        assert (job["text"], job["output"][0]["completion_tokens"]) == ("It is a kite.", 2)
        wanted = {
            "max_tokens": 33,
            "seed": 4,
            "temperature": 0.6,
            "extra_args": {"ar_task_mode": "comprehension"},
        }
        assert wanted.items() <= omni.notes[-1]["stages"][0].items()
        assert omni.notes[-1]["pictures"] == pictures

    def test_a_text_answer_is_refused_without_a_list_of_sampling_params(self, omni):
        body = {"messages": [{"role": "user", "content": "What?"}], "modalities": ["text"]}
        reply = httpx.post(f"{omni.url}/chat/completions", json=body, trust_env=False)
        assert (reply.status_code, "No comprehension stage" in reply.text) == (400, True)


class TestQwenImageEdit:
    @pytest.fixture(scope="class")
    @classmethod
    def omni(cls, front, language_model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("edit")
        (folder / "model_index.json").write_text('{"_class_name": "QwenImageEditPlusPipeline"}')
        with serving(
            front, language_model, "edit", "qwen-image-edit", "Qwen/Qwen-Image-Edit-2511", folder
        ) as served:
            yield served

    def test_an_edit_of_several_pictures(self, front, omni):
        fields = {"images": [picture()] * 4, "negative_prompt": "", "true_cfg_scale": 3, "size": "64x32"}
        job = front.finish(submit(front, "edit", prompt="join them", **fields))
        assert opened(front, job).size == (64, 32)
        assert (omni.notes[-1]["pictures"], omni.notes[-1]["stages"][0]["true_cfg_scale"]) == (4, 3)

    def test_a_prompt_that_is_too_long_fails_at_once_as_the_callers_fault(self, front, omni):
        job = front.finish(submit(front, "edit", prompt="a " * 1025, images=[picture()]), "failed")
        assert (job["attempts"], job["error"]["type"]) == (1, "invalid_request_error")

    def test_the_server_goes_on_after_a_hang_up(self, omni):
        form = {"data": {"prompt": "slowly"}, "files": {"image": ("a.png", base64.b64decode(picture()))}}
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{omni.url}/images/edits", **form, timeout=1, trust_env=False)
        assert until(lambda: omni.notes[-1].get("ended")) == "finished"

    def test_the_next_job_waits_until_a_canceled_edit_is_over(self, front, omni):
        before = len(omni.notes)
        job = submit(front, "edit", prompt="slowly", images=[picture()])
        until(lambda: len(omni.notes) > before)
        front.http.post(f"/v1/jobs/{job['id']}/cancel")
        front.finish(submit(front, "edit", prompt="next", images=[picture()]))
        assert [note.get("ended") for note in omni.notes[before:]] == [None, "finished", None]


class TestSpeech:
    @pytest.fixture(
        scope="class",
        params=[("custom_voice", "CustomVoice"), ("voice_design", "VoiceDesign"), ("base", "Base")],
        ids=lambda kinds: kinds[1],
    )
    @classmethod
    def speak(cls, front, language_model, tmp_path_factory, request):
        kind, task = request.param
        folder = tmp_path_factory.mktemp("speech") / task
        speech_checkpoint.write_configuration(folder, kind, speech_checkpoint.SMALL)
        own = {
            "CustomVoice": {"voice": "Eric", "instructions": "Be glad.", "language": "english"},
            "VoiceDesign": {"instructions": "A low voice."},
            "Base": {"ref_audio": recording(), "ref_text": "Testing."},
        }[task]
        with serving(front, language_model, task, "qwen3-tts", f"Qwen/Qwen3-TTS-12Hz-1.7B-{task}", folder):
            yield task, lambda **fields: submit(front, task, prompt="Good morning.", **own, **fields)

    @pytest.mark.parametrize(
        "fields",
        [
            {},
            {"sample_rate": 8000},
            {"output_format": "flac"},
            {"output_format": "mp3"},
            {"output_format": "opus"},
        ],
        ids=str,
    )
    def test_each_format_is_stored_whole(self, front, speak, fields):
        job = front.finish(speak[1](**fields))
        seconds = soundfile.info(io.BytesIO(front.download(job))).duration
        assert seconds == pytest.approx(real_omni.SPOKEN_TOKENS * 0.08, abs=0.08)
        assert "truncated" not in job["output"][0]

    @pytest.mark.parametrize("output_format", ["pcm", "flac"])
    def test_speech_that_reaches_its_cap_says_so(self, front, speak, output_format):
        job = speak[1](max_new_tokens=5, output_format=output_format)
        assert front.finish(job)["output"][0]["truncated"]
