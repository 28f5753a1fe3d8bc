"""Chooses the decode kernels, and tries them against their plain twins, so that no untried card errs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.kernels.decode.plain import Attention, DecodeKernels, Linear, rotary_frequencies
from inkmill.pipeline.kernels.pack import Places

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def decode_kernels(
    heads: list[int], choice: str | None, device: torch.device, dtype: torch.dtype
) -> DecodeKernels:
    """The operator's kernels, or else the fastest. A fast set is first proved against the plain one."""
    usable = ["plain"]
    if device.type == "cuda" and dtype == torch.bfloat16 and all(head.bit_count() == 1 for head in heads):
        usable.insert(0, "fused")
        if torch.cuda.get_device_capability(device) == (9, 0):
            usable.insert(0, "hopper")
    choice = choice or usable[0]
    if choice not in usable:
        raise SetupError(
            f"--kernels is {choice}, but this device, precision and model allow {' or '.join(usable)}."
        )
    if choice == "plain":
        return DecodeKernels()
    kernels: DecodeKernels
    if choice == "hopper":
        from inkmill.pipeline.kernels.decode.hopper import HopperDecodeKernels

        kernels = HopperDecodeKernels()
    else:
        from inkmill.pipeline.kernels.decode.fused import FusedDecodeKernels

        kernels = FusedDecodeKernels()
    if wrong := disagreements(kernels, device, dtype) + swayed_by_batch(kernels, device, dtype):
        raise SetupError(
            f"The {choice} kernels give wrong results on this GPU ({', '.join(wrong)}). Use --kernels plain."
        )
    return kernels


def disagreements(fast: DecodeKernels, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The names of the trials whose results differ by more than rounding explains."""
    trials = zip(_trials(fast, device, dtype), _trials(DecodeKernels(), device, dtype), strict=True)
    wrong = []
    for (name, ours), (_, plain) in trials:
        error = (ours.float() - plain.float()).norm() / plain.float().norm()
        if not error <= (_TOLERANCE[dtype] if plain.is_floating_point() else 0):
            wrong.append(name)
    return wrong


def swayed_by_batch(kernels: DecodeKernels, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The trials in which a sequence's bits change with the size of its batch, which chooses the tiles."""
    generator = torch.Generator(device).manual_seed(0)
    most = kernels.largest_batch

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def attend(qkv: Tensor) -> Tensor:
        places = Places.of(caches[: len(qkv)], [140] * len(qkv))
        return kernels.attend(qkv, whole, gains, places, layer=0, offset=0)

    def product(layer: Linear) -> Callable[[Tensor], Tensor]:
        return partial(kernels.linear, layer=layer)

    whole = Attention(8, 1, 128, rotary_frequencies(1e4, 128).to(device), 1e-6, window=256, ring=256)
    caches = list(random(most, 141, 1, 2, 1, 128))
    gains = random(2, 128)
    normed = Linear(random(4096, 1088) / 32, random(4096), norm_eps=1e-6, fp32=True)
    conv = Linear(random(192, 3 * 192) / 24, random(192), taps=3, dilation=2, fp32=True)
    trials = {
        "product in a batch": (product(normed), random(most, 1, 1088)),
        "convolution in a batch": (product(conv), random(most, 36, 192)),
        "tall convolution in a batch": (product(conv), random(most, 204, 192)),
        "attention in a batch": (attend, random(most, 1, 1280)),
    }
    sizes = [most >> halvings for halvings in range(most.bit_length())]
    wrong = []
    for name, (run, x) in trials.items():
        together = run(x)
        if not all(torch.equal(run(x[:size]), together[:size]) for size in sizes):
            wrong.append(name)
    return wrong


def _trials(kernels: DecodeKernels, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    gated = Linear(random(80, 2304) / 48, norm_eps=1e-6, activation="swiglu")
    yield "gated product", kernels.linear(3 * random(19, 1, 2304), gated)
    yield "tall gated product", kernels.linear(3 * random(1, 70, 2304), gated)
    conv = Linear(random(48, 3 * 32) / 8, random(48), taps=3, dilation=2, activation="gelu")
    yield "convolution", kernels.linear(random(2, 44, 32), conv, residual=random(2, 40, 48))
    yield "convolution", kernels.linear(random(2, 9, 32), conv, residual=random(2, 5, 48))
    yield "convolution", kernels.linear(random(2, 9, 32), replace(conv, activation="silu", fp32=True))
    yield "snake", kernels.snake(random(2, 30, 24), random(2, 24).float())
    yield "snake", kernels.snake(random(2, 70, 24), random(2, 24).float(), random(2, 9, 24)[:, 2:5])
    matrices = [random(3, 2100), random(2, 2100)]
    kernels.store_rows(Places.of(matrices, [2, 0]), random(2, 2100))
    yield "copying rows", kernels.load_rows(Places.of(matrices * 2, [2, 1, 1, 0]))

    whole = Attention(2, 1, 128, rotary_frequencies(1e4, 128).to(device), 1e-6, window=256, ring=256)
    windowed = Attention(2, 2, 64, rotary_frequencies(1e4, 64).to(device), 1e-6, window=6, ring=10)
    for name, shape, gains in [
        ("attention", whole, random(2, 128)),
        ("attention in a window", windowed, None),
    ]:
        caches = [random(shape.ring, 2, 2, shape.key_heads, shape.head_dim) for _ in range(2)]
        places = Places.of(caches, [140, 0])
        width = (shape.heads + 2 * shape.key_heads) * shape.head_dim
        yield name, kernels.attend(random(2, 3, width), shape, gains, places, layer=1, offset=0)
        yield name, kernels.attend(random(2, 1, width), shape, gains, places, layer=1, offset=3)

    logits = random(4, 300).float()
    logits[:, 200:] = -torch.inf
    dials = torch.tensor([[0, 50, 0.5], [0.9, 50, 0.7], [2, 1, 0.99], [1, 999, 0.2]], device=device)
    temperature, top_k, uniform = dials.unbind(dim=1)
    yield "sampling", kernels.sample(logits, temperature, top_k, uniform)
