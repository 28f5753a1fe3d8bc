"""Sheets whose rows name several models, on a service where one more failed to open."""

import hashlib
import json

import pytest

from harness.cluster import Cluster
from harness.random_qwen_image import make_checkpoint
from inkmill.cli.batch.rows import read_rows
from inkmill.cli.batch.table import Record
from inkmill.cli.inputs.flags import model_fields
from inkmill.client import Client
from tests.cli.calls import QUICK_FLAGS, inkmill
from tests.pipeline.pictures.forms import SCENE, saved

QUICK = {"size": "64x64", "num_inference_steps": 2}


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    models = (
        f"broken=qwen-image:{folder / 'absent'}",
        "edit=qwen-image-edit:Qwen/Qwen-Image-Edit-2511",
        f"draw=qwen-image:{make_checkpoint(folder / 'draw')}",
        "speech=qwen3-tts:Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice",
    )
    with Cluster(folder, model=None, models=",".join(models)) as cluster:
        cluster.start_api()
        yield cluster


@pytest.fixture
def check(several, tmp_path):
    def run(text, *flags):
        (tmp_path / "rows").write_text(text)
        return inkmill(several, "batch", tmp_path / "rows", "--check", *flags)

    return run


def inputs(outcome):
    assert outcome.code == 0, outcome.err
    return [row["input"] for row in json.loads(outcome.out)]


@pytest.mark.parametrize("chosen", [(), ("--model", "draw"), ("--model", "speech")])
def test_a_flag_goes_to_the_rows_whose_model_has_its_field(check, tmp_path, chosen):
    (photo := tmp_path / "a.png").write_bytes(saved(SCENE))
    flags = (*chosen, *QUICK_FLAGS, "--voice", "eric", "--image", photo)
    assert inputs(check("model,prompt\ndraw,a\nedit,b\nspeech,c\n", *flags)) == [
        {"prompt": "a", **QUICK},
        {"prompt": "b", **QUICK, "images": [str(photo)]},
        {"prompt": "c", "voice": "eric"},
    ]


@pytest.mark.parametrize("chosen", [(), ("--model", "speech")])
def test_a_format_goes_to_the_rows_of_its_own_kind(check, chosen):
    def formats(*names):
        outcome = check("model,prompt\ndraw,a\nspeech,b\n", *chosen, *(f"--format={name}" for name in names))
        return [row.get("output_format") for row in inputs(outcome)]

    assert formats("jpg") == ["jpeg", None]
    assert formats("MP3") == [None, "mp3"]
    assert formats("png", "mp3", "jpg") == ["jpeg", "mp3"]


def test_asking_for_words_leaves_speech_rows_alone(check):
    outcome = check("model,prompt\ndraw,a\nspeech,b\n", "--text")
    assert (outcome.code, "line 2" in outcome.err, "line 3" in outcome.err) == (2, True, False), outcome.err


def test_a_flag_that_no_row_can_use_is_refused(check):
    outcome = check("model,prompt\ndraw,a\n", "--voice", "eric")
    assert (outcome.code, "sets voice, but no row's model has" in outcome.err) == (2, True)
    assert "input.images" in check("model,prompt\ndraw,a\nspeech,b\n", "--image", "job:job_1").err
    assert "input.output_format" in check("model,prompt\ndraw,a\n", "--format", "mp3").err


def test_a_json_row_keeps_the_fields_of_its_own_model(check):
    given = {"draw": {"prompt": "a", "aspect_ratio": "1:1"}, "speech": {"prompt": "b", "temperature": 0.5}}
    lines = "\n".join(json.dumps({"model": model, "input": each}) for model, each in given.items())
    assert inputs(check(lines, "--model", "edit")) == list(given.values())


def test_each_row_with_no_usable_model_is_told_why(check):
    outcome = check("model,prompt\ndraw,a\n,b\nbroken,c\n")
    unnamed, broken = outcome.err.splitlines()[1:]
    assert (outcome.code, "line 3: No model was named" in unnamed, "--model" in unnamed) == (2, True, True)
    assert "line 4: The model broken failed to load" in broken


def test_a_command_says_why_it_has_no_model(several, check):
    for outcome in (check("a\nb\n"), inkmill(several, "generate", "a")):
        assert (outcome.code, outcome.err.count("--model")) == (2, 1)
    for name, cause in (("broken", "broken failed to load"), ("flux", 'no model "flux"')):
        outcome = inkmill(several, "generate", "a", "--model", name)
        assert (outcome.code, cause in outcome.err) == (2, True)
    assert several.http.get("/v1/models/broken").json() == several.post(model="broken").json()


def test_a_rows_key_holds_the_flags_that_its_model_declares_as_in_the_release(several, tmp_path):
    records = [Record(1, [("model", name), ("prompt", "a")]) for name in ("draw", "edit", "speech")]
    flags = {"size": "64x64", "images": ["job:job_1"]}
    with Client(several.url, several.key) as client:
        rows = read_rows(records, lambda name: model_fields(client, name), tmp_path, flags.items(), {})
    for row, name, kept in zip(rows, ("draw", "edit", "speech"), (flags, flags, {}), strict=True):
        request = json.dumps([{"prompt": "a"} | kept, name, None], sort_keys=True)
        assert row.key == f"{hashlib.sha256(request.encode()).hexdigest()[:32]}-1"
