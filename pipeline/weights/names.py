"""Translates the names that ComfyUI, Wan and llama.cpp give to tensors into those of the published folders.

No torch here.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from inkmill.pipeline.weights.quantized import StoredTensor

Tensors = dict[str, StoredTensor]
Rules = Sequence[tuple[str, str]]  # patterns and their replacements, applied in turn

# A file with several parts in it tells them apart by these.
_PREFIXES = {
    "transformer": r"(model\.)?diffusion_model\.|transformer\.",
    "text_encoder": r"text_encoders\.[^.]+\.transformer\.",
    "vae": r"vae\.|first_stage_model\.",
}
_WAN: Rules = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"^(encoder|decoder)\.conv1\.", r"\1.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.(up|down)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)", r".\1_blocks.\2.\1sampler.\3"),
    (r"\.(up|down)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.downsamples\.", ".down_blocks."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)
_LLAMA_CPP_LANGUAGE: Rules = (
    (r"^token_embd\.", "model.embed_tokens."),
    (r"^output_norm\.", "model.norm."),
    (r"^output\.", "lm_head."),
    (r"^(blk\.\d+)\.attn_norm\.", r"\1.input_layernorm."),
    (r"^(blk\.\d+)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"^(blk\.\d+)\.attn_([qk])_norm\.", r"\1.self_attn.\2_norm."),
    (r"^(blk\.\d+)\.attn_([qkvo])(utput)?\.", r"\1.self_attn.\2_proj."),
    (r"^(blk\.\d+)\.ffn_(gate|up|down)\.", r"\1.mlp.\2_proj."),
    (r"^blk\.", "model.layers."),
)
_LLAMA_CPP_VISION: Rules = (
    (r"^v\.patch_embd\.", "visual.patch_embed.proj."),
    (r"^v\.position_embd\.", "visual.pos_embed."),
    (r"^(v\.blk\.\d+)\.ln([12])\.", r"\1.norm\2."),
    (r"^(v\.blk\.\d+)\.attn_out\.", r"\1.attn.proj."),
    (r"^(v\.blk\.\d+)\.attn_", r"\1.attn."),
    (r"^v\.blk\.", "visual.blocks."),
)
_QWEN25_TOWER: Rules = (
    (r"\.ffn_(gate|up|down)\.", r".mlp.\1_proj."),
    (r"^v\.post_ln\.", "visual.merger.ln_q."),
    (r"^mm\.", "visual.merger.mlp."),
)
_QWEN3_TOWER: Rules = (
    (r"\.ffn_up\.", ".mlp.linear_fc1."),
    (r"\.ffn_down\.", ".mlp.linear_fc2."),
    (r"^v\.post_ln\.", "visual.merger.norm."),
    (r"^mm\.0\.", "visual.merger.linear_fc1."),
    (r"^mm\.2\.", "visual.merger.linear_fc2."),
    (r"^(v\.deepstack\.\d+)\.fc", r"\1.linear_fc"),
)


def short_name(name: str) -> str:
    """transformers saves an encoder under longer names since version 4.52. Both forms mean the same."""
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


def translate(part: str, tensors: Mapping[str, StoredTensor]) -> Tensors:
    """Keep the tensors of one part of a model, under the names that its network asks for."""
    found = dict(tensors)
    if part not in _PREFIXES:
        return found
    prefix = f"^({_PREFIXES[part]})"
    if own := {name: tensor for name, tensor in found.items() if re.match(prefix, name)}:
        found = _renamed(own, [(prefix, "")])
    return {"transformer": _transformer, "text_encoder": _encoder, "vae": _vae}[part](found)


def _renamed(tensors: Tensors, rules: Rules) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _numbers(tensors: Tensors, pattern: str) -> list[int]:
    return sorted({int(match[1]) for name in tensors if (match := re.match(pattern, name))})


def _transformer(tensors: Tensors) -> Tensors:
    for name in [name for name in tensors if name.endswith("img_mlp.gate_up.weight")]:
        fused = tensors.pop(name)
        tensors[name.replace("gate_up", "gate_layer")] = fused.half(0)
        tensors[name.replace("gate_up", "proj")] = fused.half(1)
    return tensors


def _vae(tensors: Tensors) -> Tensors:
    # Wan 2.1 numbers the decoder's layers in one sequence, in which a resampler ends each stage.
    resamplers = _numbers(tensors, r"decoder\.upsamples\.(\d+)\.resample\.")
    rules = []
    stage = 0
    first = 0
    for layer in _numbers(tensors, r"decoder\.upsamples\.(\d+)\.(?!upsamples)"):
        place = "upsamplers.0" if layer in resamplers else f"resnets.{layer - first}"
        rules.append((rf"^decoder\.upsamples\.{layer}\.", f"decoder.up_blocks.{stage}.{place}."))
        if layer in resamplers:
            stage += 1
            first = layer + 1
    return _renamed(tensors, [*rules, *_WAN])


def _encoder(tensors: Tensors) -> Tensors:
    if "token_embd.weight" in tensors:
        tensors = _renamed(tensors, _LLAMA_CPP_LANGUAGE)
    if "v.patch_embd.weight" in tensors:
        tensors = _llama_cpp_tower(tensors)
    return {short_name(name): tensor for name, tensor in tensors.items()}


def _llama_cpp_tower(tensors: Tensors) -> Tensors:
    tower = _QWEN3_TOWER if "v.position_embd.weight" in tensors else _QWEN25_TOWER
    # llama.cpp numbers these by the block that feeds them, and transformers counts them from 0.
    mergers = [
        (rf"^v\.deepstack\.{block}\.", f"visual.deepstack_merger_list.{index}.")
        for index, block in enumerate(_numbers(tensors, r"v\.deepstack\.(\d+)\."))
    ]
    tensors = _renamed(tensors, [*tower, *mergers, *_LLAMA_CPP_VISION])
    for name in [name for name in tensors if ".attn.q." in name]:
        sides = [name.replace(".q.", f".{side}.") for side in "qkv"]
        _join(tensors, sides, name.replace(".q.", ".qkv."), axis=0)
    # It keeps the two frames of the patches' 3D kernel as two 2D kernels.
    kernel = "visual.patch_embed.proj.weight"
    frames = [name for name in (kernel, f"{kernel}.1") if name in tensors]
    for name in frames:
        (extent,) = tensors[name].parts
        one_frame = replace(extent, shape=(*extent.shape[:2], 1, *extent.shape[2:]))
        tensors[name] = replace(tensors[name], parts=(one_frame,))
    _join(tensors, frames, kernel, axis=2)
    return tensors


def _join(tensors: Tensors, names: Sequence[str], whole: str, axis: int) -> None:
    pieces = [tensors.pop(name) for name in names if name in tensors]
    tensors[whole] = StoredTensor(pieces[0].name, tuple(piece.parts[0] for piece in pieces), axis)
