"""Text, audio, masks and adapters through `generate` and `batch`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.sounds import wav
from harness.waiting import until
from tests.api.openai.test_fields import PHOTO, WHITE
from tests.cli.calls import inkmill


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photo.png").write_bytes(PHOTO)
    Path("mask.png").write_bytes(WHITE)


def newest(cluster):
    return cluster.http.get("/v1/jobs").json()["data"][0]


def test_an_answer_is_printed_or_saved(writer):
    ask = ("generate", "What is it?", "--image", "photo.png", "--max-tokens", 5)
    printed = inkmill(writer, *ask, "--text")
    assert (printed.code, printed.out) == (0, f"{newest(writer)['text']}\n")
    assert (len(list(Path().iterdir())), "Cut off" in printed.err) == (2, True)
    assert inkmill(writer, *ask, "-o", "answer.txt").out == "answer.txt\n"
    assert Path("answer.txt").read_bytes().decode() == printed.out[:-1]
    assert "but output is text" in inkmill(writer, *ask, "--text", "-o", "answer.png").err


def test_a_terminal_gets_the_answer_as_it_is_written_and_no_escape_code(puppet):
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(inkmill, puppet, "generate", "Go on.", "--text", terminal=True)
        claim = puppet.claim()
        claim.text = "Once\x1b[2J\n"
        until(lambda: "Once" in sys.stdout.getvalue())
        claim.answer(f"{claim.text}upon")
        assert outcome.result().out == "Once [2J\nupon\n"


def test_speech_is_saved_and_a_sample_is_uploaded(puppet):
    Path("me.wav").write_bytes(wav(1))
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(inkmill, puppet, "generate", "Hello.", "--sample", "me.wav", "-o", "hello.wav")
        claim = puppet.claim()
        claim.succeed(wav(2))
        assert "24,044 bytes of audio/wav" in outcome.result().err
    assert Path("hello.wav").read_bytes() == wav(2)
    assert (puppet.settings["store"] / claim.job.order.files[0]).read_bytes() == wav(1)


def test_flags_give_a_mask_adapters_and_a_rewrite(writer):
    flags = (
        "--image photo.png --mask mask.png --lora ink --lora styles/chalk:0.5 --rewrite recaption --tokens 4"
    )
    outcome = inkmill(writer, "generate", "a kite", *flags.split())
    job = newest(writer)
    assert job["input"]["loras"] == [{"name": "ink", "scale": 1}, {"name": "styles/chalk", "scale": 0.5}]
    assert (outcome.code, job["input"]["mask"][:7], "Revised prompt: " in outcome.err) == (0, "sha256:", True)
    assert "whose scale is 'much'" in inkmill(writer, "generate", "a kite", "--lora", "ink:much").err


def test_a_sheet_mixes_edits_and_answers_and_its_manifest_has_the_text(writer):
    Path("sheet.csv").write_text(
        "prompt;image;mask;LoRA;output;max tokens\n"
        "a kite;photo.png;mask.png;ink:0,5 | styles/chalk;kite.png;\n"
        "What is it?;photo.png;;;Text;4\n"
    )
    assert inkmill(writer, "batch", "sheet.csv", "-o", "out").code == 0
    edit, answer = map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())
    assert (edit["files"], edit["input"]["mask"]) == (["kite.png"], "mask.png")
    assert [lora["scale"] for lora in writer.get(edit["job_id"])["input"]["loras"]] == [0.5, 1]
    assert Path("out/0002-what-is-it.txt").read_bytes().decode() == answer["text"] != ""
