"""Compiles every Triton kernel at full size for one GPU, which need not be present, and reports."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from inkmill.pipeline.kernels.fused import FusedKernels, attention_tiling
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import Lane, Plane, Segment, lay_out


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def exercise(kernels, rows, tokens, fp8):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    segment = Segment(Plane(empty(2, tokens, 4096)), Plane(empty(2, tokens, 4096)))
    lane = Lane(empty(rows, 128, dtype=torch.float32), (segment,))
    pack = lay_out([lane], kernels.block_rows, torch.bfloat16, kernels.address)
    x, factors = empty(pack.rows, 4096), empty(len(pack.table), 5, 4096, dtype=torch.float32)[:, 1]
    kernels.product = lambda x, matrix: empty(len(x.data), len(matrix.data))
    normed = kernels.modulate(x, factors, pack, fp8)
    kernels.rms_norm(x, factors[0], pack, fp8)
    qkv = kernels.qkv(normed, Operand(empty(3 * 4096, 1)), empty(2, 128, dtype=torch.float32), pack)
    kernels.operand(kernels.attend(qkv, pack, tokens % 2), fp8)
    kernels.swiglu(normed, Operand(empty(6 * 4096, 1)), pack)
    kernels.accumulate(x, normed, Operand(empty(4096, 1)), factors, pack)
    if fp8:
        kernels.expand(*kernels.operand(empty(tokens, 128), fp8)[:2], empty(tokens, 128))
    pixels, bias = empty(3, tokens, 144), empty(144, dtype=torch.float32)
    kernels.pixel_sum(kernels.pixel_norm(pixels, bias, bias), bias, pixels)
    kernels.interleave(empty(4, tokens + 1, 576), bias, pixels, empty(2, 2, 144, dtype=torch.int32))


def main(capability, shared_bytes):
    compiled, launch = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentDriver(capability))
    kernels = FusedKernels(torch.bfloat16, 128, 1e-6)
    kernels.tile, kernels.stages = attention_tiling(shared_bytes)
    counts = []
    for rows, tokens in [(256, 32), (4, 1), (700, 37)]:
        exercise(kernels, rows, tokens, fp8=capability >= 89)
        counts.append(len(compiled))
    (attention,) = (kernel for kernel in compiled.values() if kernel.name == "attend")
    print(
        json.dumps(
            {
                "counts": counts,
                "shared": attention.metadata.shared,
                "wide": "cp.async.cg" in attention.asm["ptx"],
            }
        )
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
