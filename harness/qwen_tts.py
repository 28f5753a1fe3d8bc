"""Runs the makers' Qwen3-TTS package, which needs an old transformers and so a process of its own.

Run as a script, this file reads a list of orders as JSON, and imports nothing of inkmill's.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

PINS = (
    "qwen-tts==0.1.1",
    "transformers==4.57.3",
    "huggingface_hub==0.36.2",
    "tokenizers==0.22.2",
    "einops==0.8.2",
)


def ask_reference(orders, device="cpu"):
    """An order is a checkpoint's `folder` and a job's `input`. Its answer is greedy codes and their sound.

    An input's `after` holds the text and the codes that a designed voice goes on from.
    An order with no input is answered with the names and shapes of the makers' tensors.
    """
    from harness.overlays import overlay

    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "answers.json")
        environment = os.environ | {"PYTHONPATH": str(overlay("qwen-tts", *PINS)), "HF_HUB_OFFLINE": "1"}
        ran = subprocess.run(
            [sys.executable, "-P", __file__, device, result],
            input=json.dumps(orders, default=str),
            env=environment,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr[-3000:]
        return json.loads(result.read_text())


def _stand_in_for_audio_libraries():
    """Stub the audio libraries that only the older codec uses. transformers supplies the mel filters."""
    import transformers.audio_utils
    import transformers.modeling_utils
    import transformers.processing_utils

    def mel(sr, n_fft, n_mels, fmin, fmax):
        return transformers.audio_utils.mel_filter_bank(
            n_fft // 2 + 1, n_mels, fmin, fmax, sr, "slaney", "slaney"
        ).T

    for name in ("librosa.filters", "sox", "onnxruntime", "torchaudio.compliance.kaldi"):
        while name:
            sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), mel=mel)
            name = name.rpartition(".")[0]


def _shapes(folder):
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration
    from qwen_tts.core.tokenizer_12hz.configuration_qwen3_tts_tokenizer_v2 import Qwen3TTSTokenizerV2Config
    from qwen_tts.core.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2 import Qwen3TTSTokenizerV2Model

    codec = Qwen3TTSTokenizerV2Config.from_pretrained(f"{folder}/speech_tokenizer")
    networks = {
        "": Qwen3TTSForConditionalGeneration(Qwen3TTSConfig.from_pretrained(folder)),
        "speech_tokenizer": Qwen3TTSTokenizerV2Model(codec),
    }
    return {
        place: {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
        for place, network in networks.items()
    }


def _speak(folder, job, device, loaded):
    import soundfile
    import torch
    from qwen_tts import Qwen3TTSModel
    from transformers import AutoTokenizer

    if folder not in loaded:
        loaded[folder] = Qwen3TTSModel.from_pretrained(folder, dtype=torch.float32, device_map=device)
        # From a folder, though not from the hub, the makers' loader splits words by Mistral's rule.
        loaded[folder].processor.tokenizer = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=False)
    speaker = loaded[folder]
    made = []
    generate = partial(type(speaker.model).generate, speaker.model)
    if "after" in job:  # A designed voice goes on as a clone does, with no speaker's vector.
        text, codes = job["after"]
        speaker.model.generate_speaker_prompt = lambda _: [None]
        generate = partial(
            generate,
            ref_ids=speaker._tokenize_texts([speaker._build_ref_text(text)]),
            voice_clone_prompt={
                "ref_code": [torch.tensor(codes)],
                "icl_mode": [True],
                "x_vector_only_mode": [False],
            },
        )
    speaker.model.generate = lambda **given: made.append(generate(**given)) or made[0]
    given = {name: job[name] for name in ("language", "max_new_tokens", "repetition_penalty") if name in job}
    given |= {"text": job["prompt"], "do_sample": False, "subtalker_dosample": False}
    if "ref_audio" in job:
        samples, rate = soundfile.read(job["ref_audio"], dtype="float32")
        recording = np.pad(samples, (0, rate // 2)), rate  # We end a recording with silence too.
        given["non_streaming_mode"] = True
        cloning = {name: job[name] for name in ("ref_text", "x_vector_only_mode") if name in job}
        sounds, _ = speaker.generate_voice_clone(ref_audio=recording, **cloning, **given)
    elif "voice" in job:
        sounds, _ = speaker.generate_custom_voice(
            speaker=job["voice"], instruct=job.get("instructions"), **given
        )
    else:
        sounds, _ = speaker.generate_voice_design(instruct=job["instructions"], **given)
    return {"codes": made[0][0][0].tolist(), "samples": np.asarray(sounds[0]).tolist()}


def _main(device, result):
    import torch

    torch.backends.cudnn.allow_tf32 = False
    _stand_in_for_audio_libraries()
    loaded = {}
    answers = [
        _speak(order["folder"], order["input"], device, loaded)
        if "input" in order
        else _shapes(order["folder"])
        for order in json.load(sys.stdin)
    ]
    Path(result).write_text(json.dumps(answers))


if __name__ == "__main__":
    _main(*sys.argv[1:])
