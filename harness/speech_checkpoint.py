"""Qwen3-TTS checkpoints in the makers' layout, with random weights so sensitive that any mistake shows."""

import json
import math
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from harness.random_checkpoint import random_tensor
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.families.qwen3_tts.config import Config
from inkmill.pipeline.families.qwen3_tts.loading import assemble
from inkmill.pipeline.families.qwen3_tts.text import Template

SENTENCE = "The kite rose over the blue sea, and the children ran after it."
_CONTROLS = ("pad_id", "bos_id", "eos_token_id", "think_id", "nothink_id", "think_bos_id", "think_eos_id")
_MARKS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>")


def stack(width, hidden, layers, heads, key_heads, head, **more):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    return dict(zip(names, (width, hidden, layers, heads, key_heads), strict=True), head_dim=head, **more)


PUBLISHED = {  # the 1.7B size
    "codes": 2048,
    "groups": 16,
    "talker": stack(2048, 6144, 28, 16, 8, 128, text_hidden_size=2048, text_vocab_size=151936),
    "predictor": stack(1024, 3072, 5, 16, 8, 128),
    "vocoder": stack(512, 1024, 8, 16, 16, 64, codebook_dim=512),
    "mimi": {},
    "speaker": {},
}
SMALL = {
    "codes": 64,
    "groups": 4,
    "talker": stack(48, 80, 2, 4, 2, 16, text_hidden_size=40, text_vocab_size=400),
    "predictor": stack(32, 48, 2, 2, 1, 32),
    "vocoder": stack(24, 40, 2, 2, 2, 16, codebook_dim=16, latent_dim=20, decoder_dim=64, sliding_window=5),
    "mimi": stack(16, 24, 2, 2, 2, 8, num_filters=2, num_quantizers=6, upsample_groups=16, sliding_window=20)
    | {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8},
    "speaker": {
        "enc_channels": [8, 8, 8, 16],
        "enc_kernel_sizes": [5, 3, 3, 1],
        "enc_dilations": [1, 2, 3, 1],
    }
    | {"enc_attention_channels": 6, "enc_res2net_scale": 4, "enc_se_channels": 5},
}
# Different in every dimension that speaking uses. Its predictor is as wide as its talker, as in 0.6B.
OTHER = SMALL | {
    "codes": 32,
    "groups": 3,
    "talker": stack(40, 56, 3, 3, 3, 12, text_hidden_size=24, text_vocab_size=390, rope_theta=500),
    "predictor": stack(40, 24, 1, 4, 2, 8, rms_norm_eps=0.01),
    "vocoder": stack(16, 24, 1, 4, 2, 6, codebook_dim=12, latent_dim=10, decoder_dim=24, sliding_window=9)
    | {"upsample_rates": [6, 5, 2], "upsampling_ratios": [3]},
}


def write_configuration(folder, kind, size):
    """Everything but the weights. `kind` is custom_voice, voice_design or base."""
    (folder / "speech_tokenizer").mkdir(parents=True)
    marks = _write_tokenizer(folder)
    codes = size["codes"]
    half = size["talker"]["head_dim"] // 2
    groups = {"num_code_groups": size["groups"]}
    talker = {
        "vocab_size": codes + 1024,
        "code_predictor_config": {"vocab_size": codes, "rope_theta": 1e6} | groups | size["predictor"],
        "rope_theta": 1e6,
        "rope_scaling": {"interleaved": True, "mrope_section": [half - 4, 2, 2], "rope_type": "default"},
        "codec_language_id": {"chinese": codes + 7, "english": codes + 2, "sichuan_dialect": codes + 14},
        "spk_id": {"vivian": codes + 900, "eric": codes + 800} if kind == "custom_voice" else {},
        "spk_is_dialect": {"vivian": False, "eric": "sichuan_dialect"},
    } | {f"codec_{name}": codes + 100 + index for index, name in enumerate(_CONTROLS)}
    vocoder = {"codebook_size": codes, "num_quantizers": size["groups"]} | size["vocoder"]
    frame = math.prod(vocoder.get("upsample_rates", [480]) + vocoder.get("upsampling_ratios", [4]))
    names = ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")
    files = {
        "config.json": {
            "model_type": "qwen3_tts",
            "tts_model_type": kind,
            "tts_model_size": "1b7",
            "talker_config": talker | groups | size["talker"],
            "speaker_encoder_config": {"enc_dim": size["talker"]["hidden_size"]} | size["speaker"],
        }
        | {f"{name}_token_id": token for name, token in zip(names, marks[1:], strict=True)},
        "generation_config.json": {"do_sample": True, "repetition_penalty": 1.05, "max_new_tokens": 8192},
        "speech_tokenizer/config.json": {
            "model_type": "qwen3_tts_tokenizer_12hz",
            "encoder_valid_num_quantizers": size["groups"],
            "decode_upsample_rate": frame,
            "decoder_config": vocoder,
            "encoder_config": {"codebook_size": codes} | size["mimi"],
        },
        "speech_tokenizer/preprocessor_config.json": {"feature_extractor_type": "EncodecFeatureExtractor"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def speech_tensor(name, shape, device="cpu"):
    """Like `random_tensor`, with gains that keep the sound well within its range."""
    values = random_tensor(name, tuple(shape), device).float()
    if name.endswith((".alpha", ".beta")):
        return (values - 1).bfloat16()
    if name.endswith(("embedding_sum", "embed_sum")) or "_embedding" in name:
        values *= math.sqrt(shape[1]) * (0.5 if "embed_sum" in name else 1)
    elif name.startswith("decoder.decoder.") and name.endswith("conv.weight"):
        values *= 0.05 if shape[0] == 1 else 0.7
    elif "q_norm" in name:
        values *= 2
    return values.bfloat16()


@dataclass
class RandomSpeechWeights:
    """Makes each tensor that it is asked for, and keeps it. With `endless`, the end code is never said."""

    device: torch.device
    dtype: torch.dtype
    made: dict = field(default_factory=dict)
    endless: bool = False

    def take(self, name, *shape):
        tensor = speech_tensor(name, shape, self.device)
        if self.endless and "codec_head" in name:
            tensor[-1024:] = 0  # a logit of 0 is not among the 50 likeliest of 2,048
        self.made[name] = tensor
        return tensor.to(self.dtype)

    def skip(self, name, *shape, required=True):
        self.take(name, *shape)

    def finish(self):
        pass


def random_engine(folder, endless=False, keep=True, **options):
    """An engine for the configuration in `folder` and, with `keep`, its tensors by their folder."""
    checkpoint = Checkpoint.locate(str(folder))
    device = torch.device(options.setdefault("device", "cpu"))
    made = {"": {}, "speech_tokenizer": {}}

    def open_weights(place, _prefix, dtype):
        return RandomSpeechWeights(device, dtype, made[place] if keep else {}, endless)

    config = Config.read(checkpoint)
    template = Template(checkpoint, config.model)
    return assemble(checkpoint, config, template, EngineOptions(**options), open_weights), made


def write_weights(folder, tensors):
    for place, held in tensors.items():
        save_file(held, folder / place / "model.safetensors", {"format": "pt"})
    return folder


def make_checkpoint(folder, kind, size=SMALL):
    return write_weights(folder, random_engine(write_configuration(folder, kind, size))[1])


def _write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["assistant", "user", SENTENCE], trainer)
    tokenizer.model.save(str(folder))
    marks = range(tokenizer.get_vocab_size(), tokenizer.get_vocab_size() + len(_MARKS))
    added = {token: {"content": mark, "special": True} for token, mark in zip(marks, _MARKS, strict=True)}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return marks
