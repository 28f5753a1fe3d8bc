"""The library floor: a step's matrix products from cuBLAS and its attention from cuDNN, and nothing else."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import graphed
from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig
from inkmill.pipeline.kernels.plain import PlainKernels


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def library_product(rows: int, columns: int, inner: int, fp8: bool) -> Callable[[], Tensor]:
    x, weight = random(rows, inner), random(columns, inner) / inner**0.5
    if not fp8:
        return lambda: functional.linear(x, weight)
    (x, row_scale, _), (weight, column_scale, _) = (
        PlainKernels(x.dtype, 0, 0).operand(t, True) for t in (x, weight)
    )
    scales = row_scale[:, None], column_scale[None]
    return lambda: torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)


def library_attention(model: TransformerConfig, rows: int, prefix: int) -> Callable[[], Tensor]:
    heads = (model.num_attention_heads, model.attention_head_dim)
    query, key, value = (
        random(1, tokens, *heads).transpose(1, 2) for tokens in (rows, rows + prefix, rows + prefix)
    )

    def attend() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(query, key, value)

    return attend


def floor_step(
    model: TransformerConfig, lanes: Sequence[tuple[int, int]], fp8: bool = False
) -> Callable[[], None]:
    """`lanes` has each image's rows and prefix length."""
    rows, width, hidden = sum(rows for rows, _ in lanes), model.width, model.hidden
    shapes = [(3 * width, width), (width, width), (2 * hidden, width), (width, hidden)]
    layer = [library_product(rows, *shape, fp8) for shape in shapes]
    layer[1:1] = [library_attention(model, *lane) for lane in lanes]

    def step() -> None:
        for operation in layer * model.num_layers:
            operation()

    return graphed(step)
