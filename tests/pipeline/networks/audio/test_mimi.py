"""Qwen3-TTS reads a recording with Mimi's encoder, whose own trained weights are published."""

import json

import numpy as np
import torch
from transformers import MimiModel

from harness.hub import download_or_skip
from inkmill.pipeline.networks.audio.config import MimiConfig
from inkmill.pipeline.networks.audio.mimi import MimiEncoder
from inkmill.pipeline.weights.stored import StoredWeights


@torch.inference_mode()
def test_the_trained_encoder_gives_the_codes_that_transformers_does():
    folder = download_or_skip("kyutai/mimi")
    config = MimiConfig.model_validate(json.loads((folder / "config.json").read_text()))
    seconds = np.arange(4 * 24_000 + 333) / 24_000
    pitch = 2 * np.pi * (140 * seconds + 8 * np.sin(5 * seconds))
    voice = sum(np.sin(overtone * pitch) / overtone for overtone in range(1, 9)) * np.sin(7 * seconds) ** 2
    samples = torch.tensor(0.2 * voice + np.random.default_rng(0).normal(0, 0.01, len(seconds))).float()

    encoder = MimiEncoder(config, StoredWeights(folder, torch.device("cpu"), torch.float32), "", codes=16)
    wanted = MimiModel.from_pretrained(folder).encode(samples[None, None], num_quantizers=16).audio_codes[0]
    assert len(wanted.unique()) > 200
    assert torch.equal(encoder(samples), wanted.T)
