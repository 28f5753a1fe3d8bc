"""The library floor: a step's matrix products from cuBLAS and its attention from cuDNN, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import graphed
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.kernels.triton.kernels import fp8_product

Operation = Callable[[], Tensor]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def library_product(rows: int, columns: int, inner: int, fp8: bool = False) -> Operation:
    x = random(rows, inner)
    weight = random(columns, inner) / inner**0.5
    if not fp8:
        return lambda: functional.linear(x, weight)
    operands = [PlainKernels(x.dtype, 0, 0).operand(tensor, Format.FP8) for tensor in (x, weight)]
    return lambda: fp8_product(*operands)


def library_attention(heads: int, rows: int, prefix: int = 0, key_heads: int = 0) -> Operation:
    query = random(1, rows, heads, 128).transpose(1, 2)
    key, value = (random(1, rows + prefix, key_heads or heads, 128).transpose(1, 2) for _ in range(2))

    def attend() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(query, key, value, enable_gqa=bool(key_heads))

    return attend


def floor_step(model: Any, lanes: Sequence[tuple[int, int]], fp8: bool = False) -> Callable[[], None]:
    """For Qwen-Image-2.1. `lanes` has each image's rows and the length of its prefix."""
    rows = sum(rows for rows, _ in lanes)
    width = model.width
    shapes = [(3 * width, width), (width, width), (2 * model.hidden, width), (width, model.hidden)]
    layer = [library_product(rows, *shape, fp8) for shape in shapes]
    layer[1:1] = [library_attention(model.num_attention_heads, *lane) for lane in lanes]
    return in_every_layer(layer, model.num_layers)


def floor_pass(model: Any, image_rows: int, text_rows: int) -> Callable[[], None]:
    """For Qwen-Image, whose two streams each have their own products. The modulation's are left out."""
    width = model.width
    shapes = [(3 * width, width), (width, width), (model.hidden, width), (width, model.hidden)]
    layer = [library_product(rows, *shape) for shape in shapes for rows in (image_rows, text_rows)]
    layer.insert(2, library_attention(model.num_attention_heads, image_rows + text_rows))
    return in_every_layer(layer, model.num_layers)


def in_every_layer(layer: list[Operation], layers: int) -> Callable[[], None]:
    def step() -> None:
        for operation in layer * layers:
            operation()

    return graphed(step)
