"""Triton kernels for what lies between the VAE's convolutions. No image size is compiled in."""

import triton
import triton.language as tl


@triton.jit
def _tile(
    size: int, channels: tl.constexpr, span: tl.constexpr, pixels: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The channels of this program's pixels, each value's offset, and whether it is in the image."""
    pixel = tl.program_id(0).to(tl.int64) * pixels + tl.arange(0, pixels)[:, None]
    channel = tl.arange(0, span)[None, :]
    return channel, pixel * channels + channel, (pixel < size) & (channel < channels)


@triton.jit(do_not_specialize=["size"])
def norm(
    x: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    size: int,
    channels: tl.constexpr,
    span: tl.constexpr,
    pixels: tl.constexpr,
) -> None:
    channel, at, inside = _tile(size, channels, span, pixels)
    values = tl.load(x + at, inside, other=0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + channel, channel < channels, other=0)
    values *= tl.rsqrt(tl.maximum(tl.sum(values * values, axis=1), 1e-24))[:, None]
    values *= tl.load(gain + channel, channel < channels, other=0)
    activated = tl.fdiv(values, 1 + tl.exp(-values))
    tl.store(out + at, activated.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["size"])
def add(
    x: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    size: int,
    channels: tl.constexpr,
    span: tl.constexpr,
    pixels: tl.constexpr,
) -> None:
    channel, at, inside = _tile(size, channels, span, pixels)
    values = tl.load(x + at, inside).to(tl.float32) + tl.load(bias + channel, channel < channels)
    tl.store(out + at, (values + tl.load(skip + at, inside).to(tl.float32)).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["size"])
def moments(
    x: tl.tensor, out: tl.tensor, size: int, channels: tl.constexpr, span: tl.constexpr, pixels: tl.constexpr
) -> None:
    """Each program's share of the sums and of the squares."""
    channel = tl.arange(0, span)
    sums = tl.zeros([pixels, span], tl.float32)
    squares = tl.zeros([pixels, span], tl.float32)
    for start in tl.range(tl.program_id(0) * pixels, size, tl.num_programs(0) * pixels, num_stages=3):
        pixel = (start + tl.arange(0, pixels)[:, None]).to(tl.int64)
        inside = (pixel < size) & (channel[None, :] < channels)
        values = tl.load(x + pixel * channels + channel[None, :], inside, other=0).to(tl.float32)
        sums += values
        squares += values * values
    at = out + tl.program_id(0) * 2 * channels + channel
    tl.store(at, tl.sum(sums, axis=0), channel < channels)
    tl.store(at + channels, tl.sum(squares, axis=0), channel < channels)


@triton.jit(do_not_specialize=["size"])
def silu(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    size: int,
    channels: tl.constexpr,
    span: tl.constexpr,
    pixels: tl.constexpr,
) -> None:
    channel, at, inside = _tile(size, channels, span, pixels)
    values = tl.load(x + at, inside).to(tl.float32) * tl.load(scale + channel, channel < channels)
    values += tl.load(shift + channel, channel < channels)
    tl.store(out + at, tl.fdiv(values, 1 + tl.exp(-values)).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["width"])
def interleave(
    phases: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    width: int,
    skip_channels: tl.constexpr,
    channels: tl.constexpr,
    span: tl.constexpr,
    pixels: tl.constexpr,
) -> None:
    """A run of pixels in one output row, all in columns of one parity."""
    j, row = tl.program_id(0) % 2, tl.program_id(1).to(tl.int64)
    y, i = row // 2, row % 2
    x, channel = tl.program_id(0) // 2 * pixels + tl.arange(0, pixels)[:, None], tl.arange(0, span)[None, :]
    phase, inside = 2 * i + j, (x < width) & (channel < channels)
    values = tl.load(phases + (((y + i) * (width + 1) + x + j) * 4 + phase) * channels + channel, inside)
    total = values.to(tl.float32) + tl.load(bias + channel, channel < channels)
    if skip is not None:
        source = tl.load(sources + phase * channels + channel, channel < channels, other=0)
        total += tl.load(skip + (y * width + x) * skip_channels + source, inside).to(tl.float32)
    tl.store(out + ((row * width + x) * 2 + j) * channels + channel, total.to(out.dtype.element_ty), inside)
