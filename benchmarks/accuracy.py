"""How far each mode is from diffusers in fp32, at full size with random weights, beside diffusers' own bf16.

python -m benchmarks.accuracy [--only exact|lossy]
"""

import argparse
import io
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from benchmarks.report import Report
from harness.full_size import LOSSY, PROMPT, Bench, free_memory, picture, reference_pipeline
from inkmill.pipeline.diffusion.sampler import noise
from inkmill.pipeline.pictures.sizes import Size

# With random weights a few words get little of the attention, and a wrong prefix would hide in the rounding.
LONG_PROMPT, OTHER_PROMPT = " ".join([PROMPT] * 16), "Comprehend and analyze 0123456789. " * 24
SIDE, STEPS, SEED = 1024, 2, 7  # the first of two steps covers 98% of the schedule
CASES = {"1024x1024": (1, 0), "1024x1024, two references": (1, 2), "2048x2048": (2, 0)}  # zoom, references
EXACT = {"default kernels": {}, "portable kernels": {"kernels": "fused"}}


def error(got: Tensor, wanted: Tensor) -> float:
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


def inputs(case: str, channels: int) -> tuple[Size, list[bytes], Tensor]:
    zoom, references = CASES[case]
    size = Size(zoom * SIDE, zoom * SIDE)
    return (
        size,
        [picture(seed, alpha=True) for seed in range(references)],
        noise(SEED, channels, size, torch.bfloat16),
    )


def theirs(pipeline: Any, case: str) -> Tensor:
    """How far the steps moved the noise."""
    size, files, start = inputs(case, pipeline.latent_channels)
    images = [Image.open(io.BytesIO(data)) for data in files] or None
    settings = {
        "num_inference_steps": STEPS,
        "output_type": "latent",
        "output_resolution": SIDE,
        **size._asdict(),
    }
    return pipeline(LONG_PROMPT, images, latents=start[None], **settings).images[0].cpu().float() - start


def ours(bench: Bench, case: str, prompt: str = LONG_PROMPT) -> Tensor:
    size, files, start = inputs(case, bench.model.config.vae.z_dim)
    task = bench.start(
        files, prompt=prompt, seed=SEED, num_inference_steps=STEPS, resolution=SIDE, **size._asdict()
    )
    bench.denoise(task)
    moved = task.samples[0].latents.cpu() - start
    bench.engine.release(task)
    return moved


@torch.inference_mode()
def their_pixels(vae: Any, case: str) -> Tensor:
    size, _, latents = inputs(case, vae.config.z_dim)
    scaled = latents * torch.tensor(vae.config.latents_std) + torch.tensor(vae.config.latents_mean)
    return (
        vae.decode(scaled.T.reshape(1, -1, 1, *size.grid).to(vae.device, vae.dtype))
        .sample[0, :, 0]
        .permute(1, 2, 0)
        .cpu()
    )


@torch.inference_mode()
def our_pixels(bench: Bench, case: str) -> Tensor:
    size, _, latents = inputs(case, bench.model.config.vae.z_dim)
    return bench.engine.vae.decode(latents.to(bench.engine.transformer.device), size).clamp(-1, 1).cpu()


def reference(dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    pipeline = reference_pipeline(dtype)
    moves, vae = {case: theirs(pipeline, case) for case in CASES}, pipeline.vae
    del pipeline
    free_memory()
    return moves, {case: their_pixels(vae, case) for case, (_, references) in CASES.items() if not references}


def exact_modes(report: Report) -> None:
    torch.backends.cudnn.allow_tf32 = False
    true_moves, true_pixels = reference(torch.float32)
    free_memory()
    peer_moves, peer_pixels = reference(torch.bfloat16)
    for mode, choices in EXACT.items():
        free_memory()
        bench = Bench(**choices)
        for case, wanted in true_moves.items():
            peer = error(peer_moves[case], wanted)
            report.add(f"{mode}, {case}: error against fp32", error(ours(bench, case), wanted), at_most=peer)
        if not choices:
            wrong = error(ours(bench, "1024x1024", OTHER_PROMPT), true_moves["1024x1024"])
            rounding = error(peer_moves["1024x1024"], true_moves["1024x1024"])
            report.add("control, another prompt: error against fp32", wrong, at_least=5 * rounding)
            for case, wanted in true_pixels.items():
                peer = error(peer_pixels[case], wanted)
                report.add(
                    f"VAE, {case}: error against fp32", error(our_pixels(bench, case), wanted), at_most=peer
                )
        del bench


def lossy_modes(report: Report) -> None:
    case = "1024x1024, two references"
    free_memory()
    exact = ours(Bench(), case)
    for mode, choices in LOSSY.items():
        free_memory()
        report.add(f"{mode}, {case}: error against bf16", error(ours(Bench(**choices), case), exact))


if __name__ == "__main__":
    parts = {"exact": exact_modes, "lossy": lossy_modes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--json", type=Path)
    arguments, results = parser.parse_args(), Report(torch.cuda.get_device_name())
    for name in arguments.only:
        parts[name](results)
    sys.exit(results.finish(arguments.json))
