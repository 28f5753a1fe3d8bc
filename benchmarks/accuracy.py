"""How far each mode is from diffusers in fp32, at full size with random weights, beside diffusers' own bf16.

python -m benchmarks.accuracy [--only PART ...]

Qwen-Image's reference in fp32 needs 110 GiB, so its part needs an H200.
"""

import argparse
import io
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor

from benchmarks.report import Report
from benchmarks.timing import gpu_and_torch
from harness.full_size import (
    FAMILIES,
    LOSSY,
    PROMPT,
    Bench,
    free_memory,
    picture,
    reference_pipeline,
)
from harness.random_checkpoint import RandomWeights
from harness.small_checkpoint import error
from inkmill.cli.checks.parity import draw_with_diffusers
from inkmill.pipeline.diffusion.denoiser import noise
from inkmill.pipeline.kernels.hopper.kernels import HopperKernels
from inkmill.pipeline.pictures.sizes import Size

# With random weights a few words get little of the attention, and a wrong prefix would hide in the rounding.
LONG_PROMPT = " ".join([PROMPT] * 16)
OTHER_PROMPT = "Comprehend and analyze 0123456789. " * 24
SIDE = 1024
STEPS = 2  # The first of two steps covers 98% of the schedule.
SEED = 7
EXACT = {"default kernels": {}, "portable kernels": {"kernels": "fused"}}
_LARGE_CHANNELS = 8
_LARGE_BY = 30


class Case(NamedTuple):
    side: int
    references: int = 0

    def __str__(self) -> str:
        return f"{self.side}x{self.side}" + f", {self.references} references" * bool(self.references)

    @property
    def size(self) -> Size:
        return Size(self.side, self.side)

    @property
    def files(self) -> list[bytes]:
        return [picture(seed, alpha=True) for seed in range(self.references)]


CASES = {
    "qwen-image-2.1": [Case(1024), Case(1024, 2), Case(2048)],
    "qwen-image": [Case(1024)],
    "qwen-image-edit": [Case(1024, 1)],
}
_LOSSY_CASE = Case(1024, 2)


def start_of(family: str, case: Case) -> Tensor:
    patch_side = 1 if family == FAMILIES[0] else 2
    return noise(SEED, 64 // patch_side**2, case.size, torch.bfloat16, patch_side)


def theirs(pipeline: Any, family: str, case: Case) -> Tensor:
    """How far the steps moved the noise."""
    start = start_of(family, case)
    arguments = {
        "num_inference_steps": STEPS,
        "true_cfg_scale": 1,
        "output_type": "latent",
        "latents": start[None],
        **case.size._asdict(),
    }
    if case.references:
        arguments["image"] = [Image.open(io.BytesIO(data)) for data in case.files]
    return (
        draw_with_diffusers(pipeline, SIDE, prompt=LONG_PROMPT, **arguments).images[0].cpu().float() - start
    )


def ours(bench: Bench, case: Case, prompt: str = LONG_PROMPT) -> Tensor:
    request = {"prompt": prompt, "seed": SEED, "num_inference_steps": STEPS, **case.size._asdict()}
    task = bench.start(case.files, **request, true_cfg_scale=1)
    bench.denoise(task)
    moved = task.samples[0].latents.cpu() - start_of(bench.model.family, case)
    bench.engine.release(task)
    return moved


@torch.inference_mode()
def their_pixels(vae: Any, family: str, case: Case) -> Tensor:
    channels = vae.config.z_dim
    side = int((64 // channels) ** 0.5)
    patches = start_of(family, case).view(*case.size.grid, channels, side, side)
    latents = patches.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    scaled = latents * torch.tensor(vae.config.latents_std) + torch.tensor(vae.config.latents_mean)
    video = scaled.permute(2, 0, 1)[None, :, None].to(vae.device, vae.dtype)
    return vae.decode(video).sample[0, :, 0].permute(1, 2, 0).cpu()


@torch.inference_mode()
def our_pixels(bench: Bench, case: Case) -> Tensor:
    vae = bench.engine.denoiser.vae
    decoded = vae.decode(start_of(bench.model.family, case).cuda(), case.size)
    return decoded[..., : 3 + vae.alpha].clamp(-1, 1).cpu()


def reference(family: str, dtype: torch.dtype) -> tuple[dict[Case, Tensor], dict[Case, Tensor]]:
    free_memory()
    pipeline = reference_pipeline(dtype, family)
    moves = {case: theirs(pipeline, family, case) for case in CASES[family]}
    vae = pipeline.vae
    del pipeline
    free_memory()
    return moves, {case: their_pixels(vae, family, case) for case in CASES[family] if not case.references}


def exact_modes(report: Report, family: str) -> None:
    torch.backends.cudnn.allow_tf32 = False
    true_moves, true_pixels = reference(family, torch.float32)
    peer_moves, peer_pixels = reference(family, torch.bfloat16)
    for mode, choices in EXACT.items():
        free_memory()
        bench = Bench(family=family, **choices)
        for case, wanted in true_moves.items():
            peer = error(peer_moves[case], wanted)
            report.add(f"{family}, {mode}, {case}: error", error(ours(bench, case), wanted), at_most=peer)
        if not choices:
            case = CASES[family][0]
            wrong = error(ours(bench, case, OTHER_PROMPT), true_moves[case])
            rounding = error(peer_moves[case], true_moves[case])
            report.add(f"{family}, control with another prompt: error", wrong, at_least=5 * rounding)
            for case, wanted in true_pixels.items():
                peer = error(peer_pixels[case], wanted)
                report.add(
                    f"{family}, VAE, {case}: error", error(our_pixels(bench, case), wanted), at_most=peer
                )
        del bench


def moved(norm: Any = HopperKernels.modulate, **choices: Any) -> Tensor:
    """How far an engine with these options, and `norm` before each block's products, moves the noise."""
    free_memory()
    bench = Bench(no_writing=True, **choices)
    with patch.object(HopperKernels, "modulate", norm):  # After the load, whose check would refuse it.
        return ours(bench, _LOSSY_CASE)


def lossy_modes(report: Report) -> None:
    exact = moved()
    for mode, choices in LOSSY.items():
        report.add(f"{mode}, {_LOSSY_CASE}: error against bf16", error(moved(**choices), exact))


class _WithLargeChannels(RandomWeights):
    """The attention's and the MLP's outputs get their large channels from the weights that make them.

    Every product's weights shrink by as much as its input has grown, so that its output keeps its size.
    """

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = super().take(name, *shape)
        if not name.startswith("transformer_blocks") or len(shape) != 2:
            return tensor
        tensor /= (1 + _LARGE_CHANNELS * (_LARGE_BY**2 - 1) / shape[1]) ** 0.5
        if name.endswith(("to_v.weight", "img_mlp.proj.weight")):
            tensor[_large(shape[0])] *= _LARGE_BY
        return tensor


def _large(width: int) -> slice:
    return slice(37, None, width // _LARGE_CHANNELS)


def eight_bit_errors(report: Report, *_: object) -> None:
    """Against bf16, as they are and with 8 channels of each product's input made 30 times as large."""
    modulate = HopperKernels.modulate

    def with_large_channels(kernels: HopperKernels, x: Tensor, scale: Tensor, *rest: Any) -> Any:
        enlarged = torch.empty_strided(scale.shape, scale.stride(), device=scale.device).copy_(scale)
        enlarged[:, _large(x.shape[1])] *= _LARGE_BY
        return modulate(kernels, x, enlarged, *rest)

    def compare(name: str, norm: Any, **choices: Any) -> None:
        exact, *lossy = (moved(norm, precision=name, **choices) for name in ("bf16", "fp8", "int8"))
        fp8, int8 = (error(each, exact) for each in lossy)
        report.add(name, int8 / fp8, at_most=0.45, fp8=fp8, int8=int8)

    compare("int8's error, divided by fp8's", modulate)
    compare(
        "the same with large channels",
        with_large_channels,
        weights=lambda _, *place: _WithLargeChannels(*place),
    )


if __name__ == "__main__":
    parts = {family: partial(exact_modes, family=family) for family in FAMILIES} | {"lossy": lossy_modes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    results = Report(gpu_and_torch())
    for part in arguments.only:
        parts[part](results)
    sys.exit(results.finish(arguments.json))
