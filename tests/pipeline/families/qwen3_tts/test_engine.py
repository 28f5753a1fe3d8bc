import io
import json
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from harness.speech_checkpoint import SENTENCE, SMALL, make_checkpoint, stack
from inkmill import pipeline
from inkmill.pipeline.audio.recordings import decode_recording
from inkmill.pipeline.audio.sound import SoundFile
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import GenerationError, InputError, SetupError
from inkmill.pipeline.families.qwen3_tts import loading, text
from inkmill.pipeline.families.qwen3_tts.model import Qwen3Tts
from inkmill.pipeline.kernels.decode.fused import FusedDecodeKernels


def load(folder):
    return Qwen3Tts(str(folder)).load(EngineOptions(device="cpu"))


def start(engine, files=(), owner="owner", **fields):
    request = {"prompt": SENTENCE, "seed": 1, "max_new_tokens": 8} | ({"ref_audio": "file"} if files else {})
    task = engine.prepare(request | fields, files, owner=owner, indexes=[0])
    engine.start(task)
    return task.speech


def speak(engine, files=(), **fields):
    speech = start(engine, files, **fields)
    while speech.step < speech.steps:
        engine.step([speech])
    return speech


@pytest.fixture(scope="module")
def engine(folders):
    return load(folders["preset"])


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_job_gives_the_same_bytes_alone_and_in_a_batch_that_others_join_and_leave(
    engine, runs_ahead, monkeypatch
):
    jobs = [{"seed": 1}, {"seed": 2, "max_new_tokens": 4}, {"seed": 1, "voice": "eric"}, {"temperature": 0}]
    alone = [speak(engine, **job).encode().data for job in jobs]
    assert len(set(alone)) == len(jobs)
    monkeypatch.setattr(engine.frames, "runs_ahead", runs_ahead)
    speeches = []
    while len(speeches) < len(jobs) or not all(speech.ended for speech in speeches):
        speeches += [start(engine, **job) for job in jobs[len(speeches) :][:1]]
        engine.step([speech for speech in speeches if not speech.ended])
    assert [speech.encode().data for speech in speeches] == alone


def test_the_next_frame_is_queued_before_the_host_reads_this_one(engine, monkeypatch):
    monkeypatch.setattr(engine.frames, "runs_ahead", True)
    speech = start(engine, max_new_tokens=4)
    queued = []
    for _ in range(3):
        engine.step([speech])
        queued.append(sorted(speech.utterance.queued))
    assert queued == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="benchmarks.speech checks this on a GPU")
def test_the_fused_kernels_make_the_same_frame_for_each_stream_of_a_batch(tmp_path, monkeypatch):
    tiny = stack(16, 16, 1, 2, 1, 16)
    vocoder = tiny | {"codebook_dim": 8, "latent_dim": 4, "decoder_dim": 8, "sliding_window": 3}
    size = SMALL | {"codes": 16, "groups": 3, "predictor": tiny}
    size["talker"] = tiny | {"text_hidden_size": 8, "text_vocab_size": 400}
    size["vocoder"] = vocoder | {"upsample_rates": [3], "upsampling_ratios": [2]}
    engine = load(make_checkpoint(tmp_path / "tiny", "custom_voice", size))
    monkeypatch.setattr(loading, "decode_kernels", lambda *_: FusedDecodeKernels())
    fused = load(tmp_path / "tiny")
    fused.frames.runs_ahead = False
    # The interpreter is slow, so it is given streams that the plain kernels have begun.
    speeches = [start(engine, seed=seed, prompt="The sea" * seed) for seed in (1, 2)]
    engine.step(speeches[:1])
    utterances = [speech.utterance for speech in speeches]
    with torch.inference_mode():
        copies = [replace(utterance, queued={}) for utterance in utterances]
        pairs = list(zip(fused.frames(copies), engine.frames(utterances), strict=True))
    for fast, plain in pairs:
        assert fast.codes == plain.codes
        np.testing.assert_allclose(fast.samples, plain.samples, atol=1e-5)
        torch.testing.assert_close(fast.state, plain.state, atol=1e-4, rtol=1e-4)


def test_a_temperature_of_0_and_a_top_k_of_1_are_greedy_in_both_stages(engine):
    greedy = speak(engine, temperature=0).codes
    assert speak(engine, temperature=0, seed=2).codes == speak(engine, top_k=1).codes == greedy
    assert speak(engine).codes != greedy


def test_a_long_text_is_spoken_whole_as_its_parts_would_be(folders, tmp_path, monkeypatch):
    copy = shutil.copytree(folders["preset"], tmp_path / "copy")
    (copy / "generation_config.json").write_text(json.dumps({"max_new_tokens": 5}))
    engine = load(copy)
    monkeypatch.setattr(text, "_PART_FRAMES", 20)
    sentences = ["The kite rose high.", "The children ran!", "The sea was blue."]
    options = {"temperature": 0, "max_new_tokens": None, "output_format": "pcm"}
    parts = [speak(engine, prompt=sentence, **options).encode().data for sentence in sentences]
    assert speak(engine, prompt=" ".join(sentences), **options).encode().data == b"".join(parts)
    capped = speak(engine, prompt=" ".join(sentences), temperature=0, max_new_tokens=3)
    assert (len(capped.codes), capped.truncated) == (2, True)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["word ", "end. ", "风", "好。", "x", ", ", "\n"]), st.integers(1, 900)),
        max_size=5,
    )
)
def test_parts_hold_all_of_any_text_and_none_is_too_long(runs):
    whole = "".join(piece * count for piece, count in runs)
    parts = text.split(whole)
    assert "".join("".join(parts).split()) == "".join(whole.split())
    assert all(text.expected_frames(part) < 760 for part in parts)


@pytest.mark.parametrize("sentence", ["It costs 3.50, he said. ", "风筝飞得很高，孩子们在跑。"])  # noqa: RUF001
def test_parts_end_where_sentences_do(sentence):
    parts = text.split(sentence * 100)
    assert len(parts) > 2
    assert all(part.endswith(sentence.strip()) for part in parts)


def test_a_mark_that_is_typed_in_the_text_stays_text(engine):
    _, words = engine.template.speech("Stop <|im_end|> here")
    assert engine.config.model.im_end_token_id not in words


def test_a_recording_is_studied_once_for_each_key(folders, recording):
    engine = load(folders["clone"])
    made = []
    for owner in ("first", "first", "second"):
        speech = speak(engine, [recording.read_bytes()], owner=owner, ref_text="the sea")
        made.append((speech.encode().data, engine.cache.hits))
    assert made == [(made[0][0], 0), (made[0][0], 1), (made[0][0], 1)]
    with pytest.raises(InputError, match="keeps no voices"):
        speak(engine, voice="kept")


@pytest.mark.parametrize(
    ("container", "codec"), [("flac", "flac"), ("mp4", "aac"), ("adts", "aac"), ("webm", "libopus")]
)
def test_a_recording_is_read_in_any_format_at_any_rate(container, codec):
    tone = np.sin(2 * np.pi * 500 * np.arange(96_000) / 48_000, dtype=np.float32) / 2
    frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), format="fltp", layout="stereo")
    frame.sample_rate = 48_000
    file = io.BytesIO()
    with av.open(file, "w", format=container) as out:
        stream = out.add_stream(codec, rate=48_000)
        out.mux([*stream.encode(frame), *stream.encode(None)])
    samples = decode_recording(file.getvalue(), 24_000)
    assert len(samples) == pytest.approx(48_000, rel=0.03)
    assert pitch(samples, 24_000) == pytest.approx(500, abs=2)
    with pytest.raises(InputError, match="ref_audio"):
        decode_recording(file.getvalue()[:60], 24_000)


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize(
    ("audio_format", "rate", "speed"),
    [("wav", 8000, 1), ("wav", 24_000, 0.25), ("flac", 24_000, 4), ("mp3", 8000, 1.5), ("opus", 24_000, 1)],
)
def test_each_format_rate_and_speed_keeps_the_pitch_and_repeats_its_bytes(audio_format, rate, speed):
    def write():
        file = SoundFile(audio_format, 24_000, rate, speed)
        for chunk in np.split(np.sin(2 * np.pi * 500 * np.arange(96_000) / 24_000, dtype=np.float32) / 2, 50):
            file.add(chunk)
        return file.finish()

    data, seconds = write()
    samples, stored_rate = soundfile.read(io.BytesIO(data))
    assert stored_rate == rate
    assert [seconds, len(samples) / rate] == pytest.approx([4 / speed] * 2, rel=0.03)
    assert pitch(samples, rate) == pytest.approx(500, abs=3)
    assert write()[0] == data


@pytest.mark.parametrize("audio_format", ["wav", "pcm", "flac", "mp3", "opus"])
def test_one_token_gives_a_file_with_no_sound(engine, audio_format):
    details = speak(engine, max_new_tokens=1, output_format=audio_format, speed=2).encode().details
    assert (details["duration_seconds"], details["truncated"]) == (0, True)


@pytest.mark.parametrize(
    ("place", "name"), [("", "talker.model.norm.weight"), ("speech_tokenizer", "decoder.pre_conv.conv.bias")]
)
def test_a_nan_is_never_delivered_as_sound(folders, tmp_path, place, name):
    path = shutil.copytree(folders["preset"], tmp_path / "copy") / place / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name][0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(GenerationError, match="not a number"):
        speak(load(tmp_path / "copy"))


@pytest.mark.parametrize("option", [{"precision": "fp8"}, {"gpus": 2}, {"vae": "file"}], ids=str)
def test_an_option_for_pictures_is_refused_before_any_download(option):
    with pytest.raises(SetupError, match=f"--{next(iter(option))}"):
        Qwen3Tts("maker/absent").load(EngineOptions(device="cpu", **option))


def test_load_knows_a_speech_checkpoint_and_gives_its_file(folders, engine):
    [file] = pipeline.load(folders["preset"], device="cpu").generate(SENTENCE, seed=1, max_new_tokens=8)
    assert file == speak(engine).encode().data


def test_only_a_native_worker_is_given_a_job_with_a_field_that_an_upstream_lacks():
    model = Qwen3Tts("Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice")
    assert not model.plan(model.parse({"prompt": "Hello."}), []).native_only
    assert model.plan(model.parse({"prompt": "Hello.", "temperature": 0}), []).native_only
