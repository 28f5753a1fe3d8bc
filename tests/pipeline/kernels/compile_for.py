"""Compiles every Triton kernel at full size for some GPUs, which need not be present, and reports."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from inkmill.pipeline.kernels.experts import Bank, Router
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Places, Segment, lay_out
from inkmill.pipeline.kernels.triton.few_rows import FewRowKernels
from inkmill.pipeline.kernels.triton.kernels import FusedKernels

# The shared memory that one block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
EXPERT_CAPABILITIES = (80, 90)  # Compiling is slow, and these cards can hold a model with experts.
WIDTH = 4096


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability  # Triton keeps its kernels by device.
        self.get_current_stream = lambda device: 0


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def exercise(kernels, rows, tokens, has_fp8):
    def matrix(columns):
        return [Operand(empty(columns, WIDTH, dtype=torch.int8), empty(columns, dtype=torch.float32))]

    segment = Segment(KvTensor(empty(2, tokens, WIDTH)), KvTensor(empty(2, tokens, WIDTH)))
    pack = kernels.pack([Lane(empty(rows, 128, dtype=torch.float32), (segment,))])
    x, factors = empty(pack.rows, WIDTH), empty(len(pack.table), 6, WIDTH, dtype=torch.float32)[:, 1]
    normed = kernels.modulate(x, factors, factors, pack, Format.INT8)
    qkv = kernels.qkv(normed, matrix(3 * WIDTH), empty(1, 2, 128, dtype=torch.float32), pack)
    kernels.operand(kernels.attend(qkv, pack, tokens % 2), Format.FP8 if has_fp8 else Format.INT8)
    kernels.swiglu(normed, matrix(3 * WIDTH), pack)
    kernels.gelu(normed, matrix(3 * WIDTH), pack)
    kernels.accumulate(x, normed, matrix(3 * WIDTH), factors, pack)
    kernels.product(normed, matrix(64)[0])
    if has_fp8:
        kernels.expand(empty(tokens, 128, dtype=Format.FP8.dtype), empty(tokens).float(), empty(tokens, 128))
    pixels, bias = empty(3, tokens, 144), empty(144, dtype=torch.float32)
    kernels.pixel_sum(kernels.pixel_norm(pixels, bias, bias), bias, pixels)
    kernels.interleave(empty(4, tokens + 1, 576), bias, pixels, empty(2, 2, 144, dtype=torch.int32))


def exercise_experts(rows):
    many = FusedKernels(torch.bfloat16, 128, 1e-5, 4, late_gains=True)
    few = FewRowKernels(many)
    router = Router(empty(64, 2, WIDTH), 8, 1)
    bank = Bank(rows % 3, Operand(empty(2, 512, WIDTH, dtype=torch.int8), empty(2, 512, dtype=torch.float32)))
    for kernels, count in ((many, rows), (few, 3 + rows % 3 % 2)):
        lanes = [Lane(empty(count, 128, dtype=torch.float32))]
        pack = lay_out(lanes, count if kernels is few else many.block_rows, torch.bfloat16, kernels.address)
        x = empty(pack.rows, WIDTH)
        rounded = Operand(empty(pack.rows, WIDTH, dtype=torch.int8), empty(pack.rows, dtype=torch.float32))
        routing = kernels.experts.route(kernels.experts.logits(x, router, pack), router, pack)
        kernels.experts.swiglu(rounded, [bank], routing, x)
        kernels.experts.combine(x, x, routing)
    few.accumulate(x, Operand(x), [Operand(empty(WIDTH, WIDTH))], x, pack)
    few.attend_cached(empty(len(x), 6144), Places.of([empty(1, 32, 2, 8, 128)], [0]), rows % 3)
    pixels = empty(3, rows, 128)
    many.pixel_silu(pixels, *many.pixel_moments(pixels).float(), pixels)


def compile_for(capability, launch):
    compiled = {}

    def compile_only(self, *arguments, grid, warmup, **options):
        """In place of loading the kernel, make the check that Triton makes then."""
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.metadata.shared > 1024 * SHARED_KIB[capability]:
            raise OutOfResources(kernel.metadata.shared, 1024 * SHARED_KIB[capability], "shared memory")
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentDriver(capability))
    kernels = FusedKernels(torch.bfloat16, 128, 1e-6)
    counts = []
    for rows, tokens in [(256, 32), (4, 1), (700, 37)]:
        exercise(kernels, rows, tokens, has_fp8=capability >= 89)
        if capability in EXPERT_CAPABILITIES:
            exercise_experts(rows)
        counts.append(len(compiled))
    (attention,) = (kernel for kernel in compiled.values() if kernel.name == "attend")
    return {
        "counts": counts,
        "names": sorted({kernel.name for kernel in compiled.values()}),
        "tile": kernels.attention.tilings[0]["tile"],
        "wide": "cp.async.cg" in attention.asm["ptx"],
    }


if __name__ == "__main__":
    real_launch = JITFunction.run
    print(json.dumps({capability: compile_for(int(capability), real_launch) for capability in sys.argv[1:]}))
