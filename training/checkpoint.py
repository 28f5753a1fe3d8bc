"""The miniature's shapes and tokenizer, and its folder in the published layout."""

import json
from pathlib import Path
from random import Random
from typing import Any

import torch
from diffusers import (
    AutoencoderKLQwenImage21,
    FlowMatchEulerDiscreteScheduler,
    QwenImage21Pipeline,
    QwenImage21Transformer2DModel,
)
from tokenizers import pre_tokenizers, trainers
from transformers import (
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from training.examples import well_worded_example

CARD = {
    "format": 1,
    "description": (
        "A 12 MB miniature of Qwen-Image-2.1's architecture, for trying inkmill without a GPU. It draws "
        "one or two flat shapes (circle, square, triangle, star, diamond) in 11 colours, on a coloured or "
        'transparent background, from 64 to 256 pixels a side: "a large red star in the top left on a white '
        'background". It edits them too: "make it blue", "move it to the right", "remove the background".'
    ),
    "writes": False,
    "examples": [
        "a red circle on a white background",
        "a large yellow star in the top left on a blue background",
        "a green triangle and a pink square on a black background",
        "a large orange diamond on a transparent background",
    ],
    "defaults": {"resolution": 128, "num_inference_steps": 8, "true_cfg_scale": 1.0},
}
LATENT_CHANNELS = 16
ENCODER_WIDTH = 96
SPECIAL_TOKENS = [
    f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
TEMPLATE_WORDS = "system\nComprehend and analyze the provided prompt.\nuser\nassistant\n<image1> <image2>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def untrained(seed: int) -> QwenImage21Pipeline:
    torch.manual_seed(seed)
    processor = _processor(Random(seed))
    # Layout is decided while the picture is mostly noise, so the schedule dwells there.
    scheduler = FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True,
        base_image_seq_len=256,
        base_shift=1.2,
        max_image_seq_len=8192,
        max_shift=1.6,
        shift_terminal=0.02,
    )
    return QwenImage21Pipeline(scheduler, _vae(), _encoder(processor.tokenizer), processor, _transformer())


def load(folder: Path) -> QwenImage21Pipeline:
    return QwenImage21Pipeline.from_pretrained(folder, dtype=torch.float32)


def save(pipeline: QwenImage21Pipeline, folder: Path) -> None:
    """Rounds the pipeline's weights to bf16, in place, and writes it."""
    pipeline.to("cpu", torch.bfloat16).save_pretrained(folder)
    (folder / "inkmill.json").write_text(json.dumps(CARD, indent=2) + "\n")
    for path in folder.glob("**/*.json"):
        config = json.loads(path.read_text())
        # The libraries note which folder they loaded from, which is no business of the checkpoint's.
        if config.pop("_name_or_path", None) is not None:
            path.write_text(json.dumps(config, indent=2) + "\n")
    for path in folder.glob("*/*.safetensors"):
        path.chmod(0o644)


def _processor(random: Random) -> Qwen3VLProcessor:
    """Byte-level BPE, so any text has tokens, with merges that make each known word a single one."""
    corpus = [well_worded_example(random, index % 2).prompt for index in range(20_000)]
    backend = Qwen2Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=1024, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(corpus + [TEMPLATE_WORDS] * 100, trainer)
    model = json.loads(backend.to_str())["model"]
    tokenizer = Qwen2Tokenizer(
        vocab=model["vocab"],
        merges=[tuple(pair) for pair in model["merges"]],
        unk_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=SPECIAL_TOKENS,
    )
    vision: dict[str, Any] = {
        "patch_size": 16,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return Qwen3VLProcessor(
        image_processor=Qwen2VLImageProcessor(
            size={"shortest_edge": 64**2, "longest_edge": 4096**2}, **vision
        ),
        video_processor=Qwen3VLVideoProcessor(**vision),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    )


def _encoder(tokenizer: Qwen2Tokenizer) -> Qwen3VLForConditionalGeneration:
    token = tokenizer.convert_tokens_to_ids
    config = Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": ENCODER_WIDTH,
            "intermediate_size": 2 * ENCODER_WIDTH,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "initializer_range": 0.05,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000,
                "mrope_interleaved": True,
                "mrope_section": [6, 5, 5],
            },
        },
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 32,
            "depth": 2,
            "num_heads": 1,
            "deepstack_visual_indexes": [0],
            "num_position_embeddings": 64,
            "out_hidden_size": ENCODER_WIDTH,
            "patch_size": 16,
            "spatial_merge_size": 2,
        },
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
        tie_word_embeddings=False,
    )
    encoder = Qwen3VLForConditionalGeneration(config)
    torch.nn.init.normal_(encoder.model.language_model.embed_tokens.weight, std=0.5)
    # The transformer reads references through the VAE. With these weights at zero the vision tower answers
    # one constant row for any picture, so training need not run it.
    visual = encoder.model.visual
    for merger in (visual.merger, *visual.deepstack_merger_list):
        torch.nn.init.zeros_(merger.linear_fc2.weight)
        torch.nn.init.zeros_(merger.linear_fc2.bias)
    torch.nn.init.normal_(visual.merger.linear_fc2.bias, std=0.5)
    return encoder


def _transformer() -> QwenImage21Transformer2DModel:
    transformer = QwenImage21Transformer2DModel(
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        num_layers=6,
        attention_head_dim=64,
        num_attention_heads=4,
        context_in_dim=ENCODER_WIDTH,
        mlp_ratio=2,
        axes_dims_rope=(8, 28, 28),
    )
    # The default weights leave the gates nearly shut, and attention too flat to tell neighbours apart.
    for name, parameter in transformer.named_parameters():
        if name.startswith(("time_text_embed", "modulation", "txt_in")):
            parameter.data *= 2
        elif ".norm_q." in name or ".norm_k." in name:
            parameter.data *= 1.4
    return transformer


def _vae() -> AutoencoderKLQwenImage21:
    vae = AutoencoderKLQwenImage21(
        base_dim=8,
        decoder_base_dim=16,
        z_dim=LATENT_CHANNELS,
        dim_mult=[1, 2, 4, 4, 4],
        num_res_blocks=1,
        latents_mean=[0.0] * LATENT_CHANNELS,
        latents_std=[1.0] * LATENT_CHANNELS,
    )
    # Only the posterior's mean is trained, or used. Its log-variance is a small constant.
    vae.quant_conv.weight.data[LATENT_CHANNELS:] = 0
    vae.quant_conv.bias.data[LATENT_CHANNELS:] = -6
    return vae
