"""Proves the kernels on this device and times one layer, with no checkpoint. `inkmill doctor` runs it."""

import torch
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import Lane
from inkmill.pipeline.kernels.select import choose_setup
from inkmill.pipeline.kernels.self_check import BlockShape, check_kernels
from inkmill.pipeline.networks.dit.blocks import Block, Blocks, Modulation

_HEAD_DIM = 128
_TEXT_ROWS = 32
_REPEATS = 5


@torch.inference_mode()
def try_layer(options: EngineOptions, shape: BlockShape, rows: int = 4096) -> str:
    """Says what it found. The default rows are those of a 1024x1024 picture. Raises SetupError."""
    setup = choose_setup(options)
    kernels = setup.kernels(_HEAD_DIM, shape.width, 1e-6)
    errors = check_kernels(kernels, setup.device, shape, [setup.format])

    def random(*size: int) -> Tensor:
        return torch.randn(size, device=setup.device, dtype=setup.dtype)

    def matrices(columns: int, inner: int) -> tuple[Operand, ...]:
        matrix = kernels.operand(random(columns, inner) / inner**0.5, setup.format)
        bias = random(columns) if shape.biased else None
        return (matrix._replace(data=kernels.arrange(matrix.data), bias=bias),) * shape.streams

    width = shape.width
    block = Block(
        matrices(3 * width, width),
        random(shape.streams, 2, _HEAD_DIM).float(),
        matrices(width, width),
        matrices(shape.hidden * (1 + shape.gated), width),
        matrices(width, shape.hidden),
    )
    blocks = Blocks([block], kernels)
    lanes = [Lane(random(rows, _HEAD_DIM).float())]
    if shape.streams == 2:
        text = Lane(random(_TEXT_ROWS, _HEAD_DIM).float(), stream=1, group=0)
        lanes = [Lane(lanes[0].rotation, group=0), text]
    pack = blocks.pack(lanes)
    factors = pack.per_block(random(len(lanes), 6 if shape.biased else 5, width).float().unbind())
    scale, gate, shift = factors.unbind(dim=1)[:3]
    modulation = Modulation(*(shift if shape.biased else None, scale, gate) * 2)
    x = random(pack.rows, width)

    def run() -> Moment:
        blocks.through(x.clone(), lambda _: modulation, pack, range(1))
        return Moment(setup.device)

    began = run()  # The first run compiles.
    ended = [run() for _ in range(_REPEATS)][-1]
    ended.wait()
    milliseconds = 1000 * ended.seconds_since(began) / _REPEATS
    timing = f"A layer takes {milliseconds:.2f} ms at 1024x1024 in {setup.precision}."
    if not errors:
        return f"The plain kernels are in use. {timing}"
    return f"The {kernels.name} kernels are within {max(errors.values()):.1%} of their plain twins. {timing}"
