"""Our own products and attention for the H100 and H200. The .cu files beside this one hold the kernels."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from inkmill.pipeline.kernels.cuda_driver import Module, cached_binary, tensor_map
from inkmill.pipeline.kernels.fused import FusedKernels
from inkmill.pipeline.kernels.operands import Operand, Update
from inkmill.pipeline.kernels.pack import Pack, Plane
from inkmill.pipeline.timeline import upload

OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17")
_THREADS, _SHARED_BYTES = 384, 12 * 128 * 128 + 128  # the rings' tiles, and their barriers
_TILE_COLUMNS = 256


def source() -> str:
    parts = ("common", "products", "attention")
    return "\n".join(Path(__file__).with_name(f"hopper_{part}.cu").read_text() for part in parts)


class _Product(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", "row_scales", "column_scales", "factors", "rotation")),
        *((name, ctypes.c_int) for name in ("first_block", "blocks", "columns", "inner_bytes", "rank")),
        ("factor_stride", ctypes.c_int),
        ("eps", ctypes.c_float),
    )


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("qkv", "out", "table")),
        *((name, ctypes.c_int) for name in ("blocks", "width", "layer")),
    )


class HopperKernels(FusedKernels):
    name = "hopper"

    def __init__(self, dtype: torch.dtype, head_dim: int, eps: float) -> None:
        super().__init__(dtype, head_dim, eps)
        self._module = Module(cached_binary(source(), OPTIONS), _THREADS, _SHARED_BYTES)
        self._clusters = torch.cuda.get_device_properties().multi_processor_count // 2

    def check_products(self, matrices: list[Operand], most_rows: int) -> None:
        """These add in one order at every row count."""

    def address(self, plane: Plane) -> int:
        if plane.handle is None:
            encoded = torch.frombuffer(bytearray(tensor_map(plane.data)), dtype=torch.uint8)
            plane.handle = upload(encoded, plane.data.device)
        return plane.handle.data_ptr()

    def matrix(self, weight: Tensor, fp8: bool) -> Operand:
        """Of every 32 columns, the tensor cores give a thread 4 scattered pairs. Make those 8 neighbours."""
        data, scale, _ = self.operand(weight, fp8)
        return Operand(
            data.view(torch.uint8).unflatten(0, (-1, 4, 4, 2)).transpose(1, 2).flatten(0, 3).view(data.dtype),
            scale,
        )

    def qkv(self, x: Operand, matrix: Operand, gains: Tensor, pack: Pack) -> Tensor:
        return self._product("qkv", self._output(pack, len(matrix.data)), x, matrix, pack, gains)

    def swiglu(self, x: Operand, matrix: Operand, pack: Pack) -> Tensor:
        return self._product("swiglu", self._output(pack, len(matrix.data) // 2), x, matrix, pack)

    def accumulate(self, total: Tensor, x: Operand, matrix: Operand, gate: Tensor, pack: Pack) -> None:
        self._product("accumulate", total, x, matrix, pack, gate)

    def attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        blocks, width = len(pack.table), qkv.shape[1] // 3
        out = self._output(pack, width)
        arguments = _Attention(qkv.data_ptr(), out.data_ptr(), pack.table.data_ptr(), blocks, width, layer)
        self._module.launch("attend", self._grid(blocks * width // self.head_dim), tensor_map(qkv), arguments)
        return out

    def _product(
        self, name: str, out: Tensor, x: Operand, matrix: Operand, pack: Pack, factors: Tensor | None = None
    ) -> Tensor:
        kernel, (columns, inner) = f"{name}_{'fp8' if matrix.fp8 else 'bf16'}", matrix.data.shape
        tensors = (out, x.scale, matrix.scale, factors, pack.rotation)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        stride, maps = (
            0 if factors is None else factors.stride(0),
            [tensor_map(x.data), tensor_map(matrix.data)],
        )
        for rows, update in _runs(pack, matrix):
            first, blocks, rank, adapter_maps = (
                rows.start // self.block_rows,
                (rows.stop - rows.start) // self.block_rows,
                0,
                maps,
            )
            if update:
                narrow = self.product(x, update.down, rows)
                rank, adapter_maps = narrow.shape[1], [tensor_map(narrow), tensor_map(update.up)]
            sizes = (first, blocks, columns, inner * x.data.element_size(), rank, stride)
            grid = self._grid(blocks * columns // _TILE_COLUMNS)
            self._module.launch(kernel, grid, *maps, *adapter_maps, _Product(*addresses, *sizes, self.eps))
        return out

    def _output(self, pack: Pack, columns: int) -> Tensor:
        return pack.rotation.new_empty(pack.rows, columns, dtype=self.dtype)

    def _grid(self, works: int) -> int:
        return 2 * min(works, self._clusters)


def _runs(pack: Pack, matrix: Operand) -> list[tuple[slice, Update | None]]:
    """The rows of each launch: a lane with an adapter has its own, and neighbours without one share."""
    runs: list[tuple[slice, Update | None]] = []
    for lane, rows in zip(pack.lanes, pack.padded_spans, strict=True):
        update = lane.update(matrix)
        if runs and update is None and runs[-1][1] is None:
            rows = slice(runs.pop()[0].start, rows.stop)
        runs.append((rows, update))
    return runs
