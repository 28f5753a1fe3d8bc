"""Rotated int8 in the whole engine, on the plain kernels."""

import pytest
import torch

from harness.full_size import Bench, picture
from harness.random_checkpoint import RandomLoras
from harness.small_checkpoint import error
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.plain import PlainKernels


def test_large_channels_cost_rotated_int8_far_less_than_they_cost_fp8_or_plain_int8():
    torch.manual_seed(0)
    kernels, x, weights = PlainKernels(torch.float32, 0, 0), torch.randn(64, 4096), torch.randn(128, 4096)
    x[:, 37::512] *= 30
    wanted = x @ weights.T

    def unrotated(tensor):
        step = tensor.abs().amax(dim=1, keepdim=True) / 127
        return (tensor / step).round() * step

    int8, fp8 = (
        error(kernels.product(kernels.operand(x, form), kernels.operand(weights, form)), wanted)
        for form in (Format.INT8, Format.FP8)
    )
    assert int8 < 0.45 * fp8
    assert int8 < 0.25 * error(unrotated(x) @ unrotated(weights).T, wanted)


@pytest.fixture(scope="module")
def moved(checkpoint, resident):
    def latents(loras=(), **choices):
        bench = Bench(
            checkpoint, RandomLoras(resident.model.architecture.layouts(), 4), device="cpu", **choices
        )
        task = bench.start([picture(0, 64, 64)], num_inference_steps=1, loras=list(loras))
        bench.denoise(task)
        return task.samples[0].latents

    return latents


def test_the_transformer_the_encoder_and_kept_layers_each_take_their_format(moved):
    exact = moved(precision="bf16")
    assert 0 < error(moved(precision="int8"), exact) < 0.1
    assert 0 < error(moved(encoder_precision="int8"), exact) < 0.1
    assert torch.equal(moved(precision="int8", keep_bf16=("transformer_blocks",)), exact)


def test_a_lora_does_in_int8_what_it_does_in_bf16(moved):
    lora = [{"name": RandomLoras.NAME}]
    exact = moved(lora, precision="bf16")
    assert error(moved(lora, precision="int8"), exact) < 0.2 * error(moved(precision="int8"), exact)
