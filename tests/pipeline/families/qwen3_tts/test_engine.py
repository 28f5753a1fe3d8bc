import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.speech_checkpoint import SENTENCE, SMALL, make_checkpoint, stack
from inkmill import pipeline
from inkmill.pipeline.device import timeline
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import GenerationError, InputError, SetupError
from inkmill.pipeline.families.qwen3_tts import frames, loading, prefill
from inkmill.pipeline.families.qwen3_tts.model import Qwen3Tts
from inkmill.pipeline.families.qwen3_tts.prompt import Prompt
from inkmill.pipeline.kernels.decode.fused import FusedDecodeKernels


def load(folder):
    return Qwen3Tts(str(folder)).load(EngineOptions(folder.name, device="cpu"))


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


def test_the_next_frame_is_queued_before_the_host_reads_this_one_and_a_newcomer_joins_it(engine, monkeypatch):
    monkeypatch.setattr(engine.frames, "runs_ahead", True)
    first = start(engine, max_new_tokens=4)
    engine.step([first])
    assert (len(first.codes), len(first.utterance.queued)) == (1, 1)
    second = start(engine, max_new_tokens=4)
    engine.step([first, second])
    assert (len(first.codes), len(second.codes)) == (2, 0)
    engine.step([first, second])
    assert (len(first.codes), len(second.codes)) == (3, 1)


@pytest.fixture
def twins(tmp_path, monkeypatch):
    """A tiny model with the plain kernels, and with the fused ones in Triton's interpreter."""
    if torch.cuda.is_available():
        pytest.skip("benchmarks.speech checks this on a GPU")
    tiny = stack(16, 16, 1, 2, 1, 16)
    vocoder = tiny | {"codebook_dim": 8, "latent_dim": 4, "decoder_dim": 8, "sliding_window": 3}
    size = SMALL | {"codes": 16, "groups": 3, "predictor": tiny}
    size["talker"] = tiny | {"text_hidden_size": 8, "text_vocab_size": 400}
    size["vocoder"] = vocoder | {"upsample_rates": [3], "upsampling_ratios": [2]}
    engine = load(make_checkpoint(tmp_path / "tiny", "custom_voice", size))
    monkeypatch.setattr(loading, "decode_kernels", lambda *_: FusedDecodeKernels())
    return engine, load(tmp_path / "tiny")


class Replayed:
    """Stands in for a CUDA graph: it runs its pass again, on the inputs that it was recorded with."""

    def __init__(self, forward, inputs, _pool):
        self._forward = forward
        self.inputs = inputs

    def __call__(self, *inputs):
        for recorded, new in zip(self.inputs, inputs, strict=False):
            recorded.copy_(new)
        return self._forward()


@torch.inference_mode()
def test_prompts_that_are_read_together_in_pieces_fill_their_caches_as_they_would_alone(twins, monkeypatch):
    plain, fused = (engine.frames.talker for engine in twins)
    monkeypatch.setattr(prefill, "Graph", Replayed)
    monkeypatch.setattr(prefill, "_GRAPH_PIECES", (2,))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    sound = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
    prompts = [Prompt([(7, 1)] * 3), Prompt([(row, row % 4 - 1) for row in range(18)], {15: sound})]
    together = prefill.PromptReader(fused)
    together.record_graphs(fused.stack.new_cache(16), None)
    caches = [fused.stack.new_cache(32) for _ in prompts]
    last_rows = together(list(zip(prompts, caches, strict=True)))
    for prompt, cache, last_row in zip(prompts, caches, last_rows, strict=True):
        alone = plain.stack.new_cache(len(prompt.ids))
        [wanted] = prefill.PromptReader(plain)([(prompt, alone)])
        torch.testing.assert_close((cache[: len(alone)], last_row), (alone, wanted), atol=1e-4, rtol=1e-4)


def test_the_fused_kernels_make_the_same_frame_for_each_stream_of_a_batch(twins):
    engine, fused = twins
    fused.frames.runs_ahead = False
    # The interpreter is slow, so it is given streams that the plain kernels have begun.
    speeches = [start(engine, seed=seed, prompt="The sea" * seed) for seed in (1, 2)]
    engine.step(speeches[:1])
    utterances = [speech.utterance for speech in speeches]
    with torch.inference_mode():
        engine.frames._read_prompts(utterances[1:])
        copies = list(map(copied, utterances))
        pairs = list(zip(fused.frames(copies), engine.frames(utterances), strict=True))
    for fast, plain in pairs:
        assert fast.codes == plain.codes
        np.testing.assert_allclose(fast.samples, plain.samples, atol=1e-5)
    for copy, utterance in zip(copies, utterances, strict=True):
        torch.testing.assert_close(copy.past[1::2], utterance.past[1::2], atol=1e-4, rtol=1e-4)


def copied(utterance):
    past = tuple(tensor.clone() for tensor in utterance.past)
    tables = utterance.tables.copy()
    tables[..., 0] = [tensor.data_ptr() for tensor in past]
    return replace(utterance, past=past, tables=tables, queued=[])


def test_a_batch_shares_the_devices_time_since_it_was_asked_for_or_since_the_one_before(monkeypatch):
    def at(seconds):
        monkeypatch.setattr(timeline, "time", SimpleNamespace(perf_counter=lambda: seconds))
        return timeline.Moment(torch.device("cpu"))

    for asked, before in [(2, 6), (6, 2)]:
        batch = frames._Batch(torch.zeros(2, 8), 4, at(10), (at(asked), at(before)))
        assert [frame.gpu_seconds for frame in batch.frames] == [2, 2]


def test_a_temperature_of_0_and_a_top_k_of_1_are_greedy_in_both_stages(engine):
    greedy = speak(engine, temperature=0).codes
    assert speak(engine, temperature=0, seed=2).codes == speak(engine, top_k=1).codes == greedy
    assert speak(engine).codes != greedy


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
    with pytest.raises(InputError, match="no such voice"):
        speak(engine, voice="kept")


@pytest.mark.parametrize("audio_format", ["wav", "pcm", "flac", "mp3", "opus", "aac"])
def test_the_fewest_tokens_give_a_file_with_some_sound(engine, audio_format):
    details = speak(engine, max_new_tokens=2, output_format=audio_format, speed=2).encode().details
    assert (details["duration_seconds"] > 0, details["truncated"]) == (True, True)
    with pytest.raises(ValueError, match="max_new_tokens"):
        speak(engine, max_new_tokens=1)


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
