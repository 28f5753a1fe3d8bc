"""The configuration of Qwen-Image and Qwen-Image-Edit at any size, in the published layout."""

import json
from pathlib import Path

from harness.random_checkpoint import (
    DYNAMIC_SHIFT,
    Shape,
    latent_statistics,
    mark_ids,
    train_tokenizer,
    write_json_files,
    write_weights,
)
from inkmill.pipeline.families.qwen_image.edit import QwenImageEditArchitecture
from inkmill.pipeline.families.qwen_image.model import QwenImageArchitecture

SMALL = Shape(
    transformer={
        "num_layers": 3,
        "num_attention_heads": 4,
        "attention_head_dim": 16,
        "axes_dims_rope": [4, 6, 6],
    },
    vae={"base_dim": 4, "z_dim": 5, "num_res_blocks": 1},
    text={
        "hidden_size": 96,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "vocab_size": 720,
        "rope_scaling": {"mrope_section": [2, 3, 3], "rope_type": "default", "type": "default"},
    },
    vision={
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 44,
        "num_heads": 2,
        "fullatt_block_indexes": [1],
    },
)


def write_configuration(folder: Path, shape: Shape, edits: bool) -> Path:
    """Everything but the weights. The dimensions are the published ones, unless `shape` overrides them."""
    from transformers import Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

    prompts = (kind.system_prompt for kind in (QwenImageArchitecture, QwenImageEditArchitecture))
    tokenizer = train_tokenizer(*prompts, "Picture", vocabulary=700)
    _write_vocabulary_and_merges(folder / "tokenizer", tokenizer)
    index = {
        "_class_name": QwenImageArchitecture.pipeline,
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "Qwen2_5_VLForConditionalGeneration"],
        "tokenizer": ["transformers", "Qwen2Tokenizer"],
        "transformer": ["diffusers", "QwenImageTransformer2DModel"],
        "vae": ["diffusers", "AutoencoderKLQwenImage"],
    }
    if edits:
        images = Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 3584**2})
        Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor()).save_pretrained(folder / "processor")
        index["_class_name"] = QwenImageEditArchitecture.pipeline
        index["processor"] = ["transformers", "Qwen2VLProcessor"]

    text = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "rope_scaling": {"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"},
        "bos_token_id": None,
        "eos_token_id": None,
    } | shape.text
    vision = {"hidden_size": 1280, "out_hidden_size": text["hidden_size"]} | shape.vision
    channels = shape.vae.get("z_dim", 16)
    streams = {
        "in_channels": 4 * channels,
        "out_channels": channels,
        "joint_attention_dim": text["hidden_size"],
    }
    encoder = {"model_type": "qwen2_5_vl", "tie_word_embeddings": False, "vision_config": vision}
    files = {
        "model_index.json": index,
        "text_encoder/config.json": encoder | text | mark_ids(tokenizer),
        "transformer/config.json": streams | shape.transformer,
        "vae/config.json": latent_statistics(channels) | shape.vae,
        "scheduler/scheduler_config.json": DYNAMIC_SHIFT,
    }
    return write_json_files(folder, files)


def make_checkpoint(folder: Path, shape: Shape = SMALL, edits: bool = False) -> Path:
    write_weights(write_configuration(folder, shape, edits), shape)
    (folder / "inkmill.json").write_text('{"defaults": {"resolution": 64, "num_inference_steps": 4}}')
    return folder


def _write_vocabulary_and_merges(folder: Path, tokenizer) -> None:
    """The published `tokenizer` folder has no tokenizer.json."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    marks = {token.pop("id"): token for token in definition["added_tokens"]}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": marks}
    write_json_files(folder, {"vocab.json": definition["model"]["vocab"], "tokenizer_config.json": settings})
    merges = (" ".join(pair) for pair in definition["model"]["merges"])
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges]))
