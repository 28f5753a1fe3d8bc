"""Writes a checkpoint's parts as the single files that ComfyUI's users have."""

import json
import re

import torch
from safetensors.torch import load_file

from inkmill.pipeline.weights.rotation import rotate

COMFY_PREFIX = "model.diffusion_model."
ROTATED = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}


def folder_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def comfy_transformer(tensors, prefix=COMFY_PREFIX):
    """With each MLP's two inputs fused, the gate's rows first."""
    tensors = dict(tensors)
    for name in [name for name in tensors if "img_mlp.gate_layer" in name]:
        halves = [tensors.pop(name), tensors.pop(name.replace("gate_layer", "proj"))]
        tensors[name.replace("gate_layer", "gate_up")] = torch.cat(halves)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def quantized(tensors, record, quantize, scale_word="weight_scale"):
    """Quantize the blocks' matrices. `quantize` gives values and a scale, either of which may be None."""
    result = {}
    for name, tensor in tensors.items():
        result[name] = tensor
        if tensor.dim() == 2 and re.search(r"(transformer_blocks|layers)\.\d", name):
            layer = name.removesuffix(".weight")
            result[name], scale = quantize(tensor)
            if scale is not None:
                result[f"{layer}.{scale_word}"] = scale
            if record:
                result[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(record).encode())).byte()
    return result


def rotated_int8(matrix):
    rotated = rotate(matrix)
    scales = rotated.abs().amax(dim=1, keepdim=True) / 127
    return (rotated / scales).round().char(), scales


def wan_vae(tensors, blocks_per_stage=None):
    """Wan's own names and video kernels. With `blocks_per_stage`, Wan 2.1's, whose stages are not nested."""
    words = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
    words |= {"conv_shortcut": "shortcut", "conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}
    words |= {"quant_conv": "conv1", "post_quant_conv": "conv2", "down_blocks": "downsamples"}
    words |= {"up_blocks": "upsamples"}
    result = {}
    for name, tensor in tensors.items():
        if tensor.dim() == 4 and name.endswith(".weight") and not re.search("resample|attentions", name):
            tensor = tensor[:, :, None].contiguous()
        wan = ".".join(words.get(word, word) for word in name.split("."))
        for place, index in {"resnets.0": 0, "attentions.0": 1, "resnets.1": 2}.items():
            wan = wan.replace(f"mid_block.{place}", f"middle.{index}")
        if stage := re.search(r"(up|down)samples\.(\d+)\.(?:resnets\.(\d+)|\1samplers?(?:\.0)?)", wan):
            way, number, block = stage.groups()
            if block is None:
                siblings = [re.search(rf"{way}_blocks\.{number}\.resnets\.(\d+)", key) for key in tensors]
                block = 1 + max(int(match[1]) for match in siblings if match)
            place = f"{number}.{way}samples.{block}"
            if blocks_per_stage:
                place = int(number) * (blocks_per_stage + 1) + int(block)
            wan = wan.replace(stage[0], f"{way}samples.{place}")
        result[wan] = tensor
    return result
