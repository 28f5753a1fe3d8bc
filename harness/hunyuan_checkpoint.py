"""HunyuanImage checkpoints with random weights, in the published layout."""

import json
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.random_checkpoint import random_tensor, write_json_files
from inkmill.pipeline import catalog
from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Limits
from inkmill.pipeline.kernels.formats import KeptLayers
from inkmill.pipeline.kernels.select import choose_setup
from inkmill.pipeline.weights.stored import BlankWeights

# The makers' code needs every key that is here, though we would assume some.
PUBLISHED = {
    "model_type": "hunyuan_image_3_moe",
    "vocab_size": 133_120,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_head_dim": 128,
    "intermediate_size": 3072,
    "num_experts": 64,
    "moe_topk": 8,
    "moe_intermediate_size": 3072,
    "num_shared_expert": 1,
    "use_mixed_mlp_moe": True,
    "use_qk_norm": True,
    "norm_type": "rms",
    "rope_scaling": {"type": "custom"},
    "max_position_embeddings": 22_800,
    "cond_token_attn_type": "joint_full",
    "vae_autocast_dtype": "float32",
    "vae": {
        "block_out_channels": [128, 256, 512, 1024, 1024],
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 32,
        "layers_per_block": 2,
        "ffactor_spatial": 16,
        "ffactor_temporal": 4,
        "sample_size": 384,
        "sample_tsize": 96,
        "scaling_factor": 0.56,
    },
    "vit_type": "siglip2-so400m-patch16-naflex",
    "vit": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_patches": 256,
        "patch_size": 16,
        "num_channels": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
        "attention_dropout": 0.0,
        "_attn_implementation": "sdpa",
        "output_attentions": False,
        "output_hidden_states": False,
        "use_return_dict": True,
    },
    "vit_processor": {"max_num_patches": 1024, "patch_size": 16},
    "vit_aligner": {"projector_type": "mlp_gelu", "depth": 2, "input_dim": 1152, "n_embed": 4096},
}
SMALL = PUBLISHED | {
    "vocab_size": 336,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "attention_head_dim": 16,
    "num_experts": 6,
    "moe_topk": [3, 2],
    "moe_intermediate_size": [32, 64],
    "num_shared_expert": [1, 2],
    "rope_theta": 500.0,
    "image_base_size": 256,
    "patch_embed_hidden_dim": 64,
    "vae": PUBLISHED["vae"]
    | {"block_out_channels": [32, 32, 32, 64, 64], "latent_channels": 8, "layers_per_block": 1},
    "vit": PUBLISHED["vit"]
    | {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2},
    "vit_processor": {"max_num_patches": 30, "patch_size": 16},
    "vit_aligner": PUBLISHED["vit_aligner"] | {"input_dim": 24, "n_embed": 96},
}
DISTILLED = {"cfg_distilled": True, "use_meanflow": True}
GENERATION = {
    "diff_infer_steps": 50,
    "diff_guidance_scale": 2.5,
    "flow_shift": 3.0,
    "bot_task": "think_recaption",
    "use_system_prompt": "en_unified",
    "sequence_template": "instruct",
    "drop_think": False,
    "do_sample": True,
    "temperature": 0.6,
    "top_p": 0.95,
    "top_k": 1024,
    "max_length": 22_800,
}
SYSTEM_PROMPTS = {
    "unified_system_prompt_en": "You draw and you answer.\n",
    "t2i_system_prompt_en_vanilla": "\nDraw.\n",
    "t2i_system_prompt_en_recaption": "\nSay it again, and draw.\n",
    "t2i_system_prompt_en_think_recaption": "\nThink, say it again, and draw.\n",
}
_WORDS = "boi eoi img cfg timestep timestep_r guidance joint_img_sep img_size_256 img_size_1024"
MARKS = [
    "<|startoftext|>",
    "<|endoftext|>",
    "<pad>",
    *(f"<{word}>" for word in _WORDS.split()),
    *(f"<{slash}{word}>" for word in ("think", "recaption", "answer") for slash in ("", "/")),
    *(f"<img_ratio_{index}>" for index in range(37)),
]
_SECTIONS = {"<think>": "</think>", "<recaption>": "</recaption>", "Ġ": "<|endoftext|>"}  # Ġ is a space.
_SECTION_TOKENS = 4
_CHOICES = 5


def write_configuration(
    folder: Path, config: dict, generation: dict = GENERATION, system_tokens: int = 0
) -> Path:
    """Everything but the weights. `system_tokens` lengthens the usual system prompt."""
    write_json_files(folder, {"config.json": config, "generation_config.json": generation})
    prompts = SYSTEM_PROMPTS | ({"unified_system_prompt_en": "x" * system_tokens} if system_tokens else {})
    lines = [f"{name} = {text!r}" for name, text in prompts.items()]
    (folder / "system_prompt.py").write_text("\n".join([*lines, "raise SystemExit('This must never run.')"]))
    # These merges would join pieces that the makers tokenize apart.
    merges = [("Ġ", "a"), ("Ċ", "Ċ"), (".", "ĊĊ")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    marks = dict(zip(("bos_token", "eos_token", "pad_token"), MARKS, strict=False))
    return write_json_files(folder, {"tokenizer_config.json": marks})


def make_checkpoint(folder: Path, distilled: bool = False, changes: dict | None = None) -> Path:
    """A small one, in two shards."""
    config = SMALL | (DISTILLED if distilled else {}) | (changes or {})
    write_configuration(folder, config, GENERATION | {"diff_infer_steps": 2 if distilled else 3})
    blank = BlankWeights(torch.device("cpu"), torch.float32)
    options = EngineOptions(device="cpu")
    parts = Parts(options, choose_setup(options), lambda *_: blank, Cache(0), KeptLayers(), None)
    catalog.open_model(str(folder), None, Limits()).architecture.load(parts)
    tensors = {name: weight(name, shape, "cpu").float() for name, shape in sorted(blank.shapes.items())}
    _script(tensors, Tokenizer.from_file(str(folder / "tokenizer.json")))
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def weight(name: str, shape: tuple[int, ...], device: torch.device | str) -> torch.Tensor:
    """Like `random_tensor`, given that this autoencoder meets every frame of its kernels."""
    tensor = random_tensor(name, shape, device)
    if len(shape) == 5:
        tensor = tensor / shape[2] ** 0.5
    gains = {"wte.weight": shape[-1] ** 0.5, "query_layernorm.weight": 2, "decoder.conv_out.weight": 0.7}
    return tensor * next((gain for end, gain in gains.items() if name.endswith(end)), 1)


def _script(tensors: dict[str, torch.Tensor], tokenizer: Tokenizer) -> None:
    """Random weights would never end a section, so each is made four characters long.

    A token raises a channel that no layer writes, and the head reads it as which five characters may follow.
    Which of them does still depends on all that came before.
    """
    words = tensors["model.wte.weight"]
    head = tensors["lm_head.weight"]
    channels = len(_SECTIONS) * (_SECTION_TOKENS + 1)
    for name, tensor in tensors.items():
        if name.startswith("model.") and name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[:channels] = 0
    words[:, :channels] = head[:, :channels] = 0
    characters = iter(string.ascii_letters + string.digits)
    channel = 0
    for opening, closing in _SECTIONS.items():
        earlier = [opening]
        for index in range(_SECTION_TOKENS + 1):
            later = [next(characters) for _ in range(_CHOICES)] if index < _SECTION_TOKENS else [closing]
            words[[tokenizer.token_to_id(token) for token in earlier], channel] = 2
            head[[tokenizer.token_to_id(token) for token in later], channel] = 40
            earlier = later
            channel += 1
    # The last four shapes have their full size at any base size, and would be slow.
    head[[tokenizer.token_to_id(f"<img_ratio_{index}>") for index in range(33, 37)]] = 0
