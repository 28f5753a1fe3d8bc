"""Compiles speech's kernels at their largest tiles for a GPU that need not be present, and reports."""

import json
import sys

import torch
import triton
from triton.runtime.jit import JITFunction

from inkmill.pipeline.kernels.decode.fused import FusedDecodeKernels
from inkmill.pipeline.kernels.decode.plain import Attention, Linear
from inkmill.pipeline.kernels.pack import Places
from tests.pipeline.kernels.compile_for import AbsentDriver


def main(capability):
    shared_bytes = {}
    launch = JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        shared_bytes[kernel.hash] = kernel.metadata.shared

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentDriver(capability))
    kernels = FusedDecodeKernels()
    kernels.overlap = capability == 90
    for length, outputs in [(1, 1024), (1, 4096), (99, 4096), (999, 4096)]:
        kernels.linear(
            empty(2, length, 2048), Linear(empty(outputs, 2048), norm_eps=1e-6, activation="swiglu")
        )
    shape = Attention(16, 8, 128, torch.empty(128), 1e-6, 32768, 32768)
    kernels.attend(empty(1, 1, 4096), shape, empty(2, 128), Places.of([empty(9, 28, 2, 8, 128)], [0]), 0, 0)
    kernels.snake(empty(1, 9, 96), torch.empty(2, 96), empty(1, 6, 96))
    states = Places.of([empty(1, 4096)], [0])
    kernels.store_rows(states, kernels.load_rows(states))
    kernels.sample(torch.empty(2, 3072), *torch.empty(2, 3).unbind(dim=1))
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
