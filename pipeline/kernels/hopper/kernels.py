"""Our own products and attention for the H100 and H200. The .cu files beside this one hold the kernels."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.kernels.cuda_driver import Module, tensor_map
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.hopper.experts import HopperExperts
from inkmill.pipeline.kernels.hopper.modules import SHARED_BYTES, THREADS, fields, module, pointer
from inkmill.pipeline.kernels.operands import FullUpdate, Operand, Streams
from inkmill.pipeline.kernels.pack import KvTensor, Pack, Run
from inkmill.pipeline.kernels.triton.kernels import FusedKernels, empty_operand

TILE_COLUMNS = 256
_WARP_CHANNELS = 1024  # of a row that is rounded to int8


# These mirror the structs of the same names in the kernels.
class _Works(ctypes.Structure):
    _fields_ = fields(ctypes.c_int, "blocks short_blocks columns bundle")


class _Part(ctypes.Structure):
    _fields_ = fields(ctypes.c_void_p, "column_scales bias gains") + fields(ctypes.c_int, "first_block rank")


class _Product(ctypes.Structure):
    _fields_ = (
        fields(_Part, "first second")
        + fields(ctypes.c_void_p, "out row_scales gates rotation")
        + fields(_Works, "works")
        + fields(ctypes.c_int, "columns inner_bytes gate_stride key_width")
        + fields(ctypes.c_float, "eps")
    )


class _Attention(ctypes.Structure):
    _fields_ = (
        fields(ctypes.c_void_p, "qkv out table")
        + fields(_Works, "works")
        + fields(ctypes.c_int, "width key_width layer")
    )


class _Rows(ctypes.Structure):
    _fields_ = (
        fields(ctypes.c_void_p, "x scale shift out row_scales")
        + fields(ctypes.c_int, "width stride")
        + fields(ctypes.c_float, "eps")
    )


class HopperKernels(FusedKernels):
    """It replaces the products, attention and int8's rounding. The small kernels are those of `fused`."""

    name = "hopper"

    def __init__(
        self, dtype: torch.dtype, head_dim: int, eps: float, shared_heads: int = 1, late_gains: bool = False
    ) -> None:
        super().__init__(dtype, head_dim, eps, shared_heads, late_gains)
        self.experts = HopperExperts(dtype, eps)
        self._clusters = torch.cuda.get_device_properties().multi_processor_count // 2

    def check_products(self, matrices: Sequence[Operand], most_rows: int) -> None:
        """There is nothing to check, because these products add in one order at every row count."""

    def address(self, kv: KvTensor) -> int:
        if kv.handle is None:
            encoded = torch.frombuffer(bytearray(tensor_map(kv.data)), dtype=torch.uint8)
            kv.handle = upload(encoded, kv.data.device)
        return kv.handle.data_ptr()

    def arrange(self, weights: Tensor) -> Tensor:
        """Of every 32 columns, the tensor cores give a thread 4 scattered pairs. Make those 8 neighbours."""
        words: Tensor = weights.view(torch.int64).unflatten(0, (-1, 4, 4, 2))
        return words.transpose(1, 2).flatten(0, 3).view(weights.dtype)

    def operand(self, x: Tensor, form: Format) -> Operand:
        if form is not Format.INT8:
            return super().operand(x, form)
        return self._to_int8("round_rows", x.contiguous(), None, None)

    def modulate(self, x: Tensor, scale: Tensor, shift: Tensor | None, pack: Pack, form: Format) -> Operand:
        if form is not Format.INT8:
            return super().modulate(x, scale, shift, pack, form)
        return self._to_int8("modulate_rows", x, scale, shift)

    def rms_norm(self, x: Tensor, gain: Tensor, pack: Pack, form: Format) -> Operand:
        if form is not Format.INT8:
            return super().rms_norm(x, gain, pack, form)
        return self._to_int8("norm_rows", x, gain.as_strided((1, len(gain)), (0, 1)), None)

    def qkv(self, x: Operand, matrices: Streams, gains: Tensor | None, pack: Pack) -> Tensor:
        assert gains is not None
        out = self._output(pack, len(matrices[0].data))
        return self._product(
            "qkv_late_gains" if self.late_gains else "qkv", out, x, matrices, pack, gains=gains
        )

    def swiglu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        return self._product("swiglu", self._output(pack, len(matrices[0].data) // 2), x, matrices, pack)

    def gelu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        return self._product("gelu", self._output(pack, len(matrices[0].data)), x, matrices, pack)

    def accumulate(self, total: Tensor, x: Operand, matrices: Streams, gate: Tensor, pack: Pack) -> None:
        self._product("accumulate", total, x, matrices, pack, gates=gate)

    def attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        key_width = qkv.shape[1] // (self.shared_heads + 2)
        width = self.shared_heads * key_width
        out = self._output(pack, width)
        works = self._works(pack, slice(0, pack.rows), width // self.head_dim)
        arguments = _Attention(
            qkv.data_ptr(), out.data_ptr(), pack.table.data_ptr(), works, width, key_width, layer
        )
        self._launch(module("attention"), "attend", works, tensor_map(qkv), arguments)
        return out

    def _product(
        self,
        name: str,
        out: Tensor,
        x: Operand,
        matrices: Streams,
        pack: Pack,
        gains: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """A launch takes two runs, such as the images' rows and their texts', each with its own weights."""
        columns, inner = matrices[0].data.shape
        addresses = [pointer(tensor) for tensor in (out, x.scale, gates, pack.rotation)]
        gate_stride = 0 if gates is None else gates.stride(0)
        sizes = (columns, inner * x.data.element_size(), gate_stride, columns // (self.shared_heads + 2))
        for index in range(0, len(pack.runs), 2):
            runs = pack.runs[index : index + 2]
            described = [self._part(x, matrices, gains, run) for run in runs]
            first, first_tensors = described[0]
            second, second_tensors = described[-1]
            rows = slice(runs[0].rows.start, runs[-1].rows.stop)
            works = self._works(pack, rows, columns // TILE_COLUMNS)
            maps = [tensor_map(tensor) for tensor in (x.data, *first_tensors, *second_tensors)]
            product = _Product(first, second, *addresses, works, *sizes, self.eps)
            self._launch(module("products", x.format), name, works, *maps, product)
        return out

    def _part(
        self, x: Operand, matrices: Streams, gains: Tensor | None, run: Run
    ) -> tuple[_Part, list[Tensor]]:
        """A run's description, and its three matrices: the weights, and the two of its adapter's product."""
        matrix = matrices[run.first.stream]
        own_gains = None if gains is None else gains.data_ptr() + run.first.stream * 4 * gains.stride(0)
        part = _Part(
            pointer(matrix.scale), pointer(matrix.bias), own_gains, run.rows.start // self.block_rows
        )
        update = run.first.update(matrix)
        if update is None:
            return part, [matrix.data] * 3
        if isinstance(update, FullUpdate):  # To the kernel, it is an adapter whose first factor does nothing.
            narrow = [x.unrounded(rows, self.dtype).contiguous() for rows in run.spans]
            up = self.arrange(update.matrix())
        else:
            narrow = [self.product(x, update.down, rows) for rows in run.spans]
            up = update.up
        part.rank = up.shape[1]
        return part, [matrix.data, narrow[0] if len(narrow) == 1 else torch.cat(narrow), up]

    def _works(self, pack: Pack, rows: slice, columns: int) -> _Works:
        """The launch's work items. Those of a short block take half the time, so they go in pairs."""
        short_blocks = min(pack.short_blocks(rows.stop), (rows.stop - rows.start) // self.block_rows)
        blocks = (rows.stop - rows.start) // self.block_rows - short_blocks
        return _Works(blocks, short_blocks, columns, 2 if blocks else 1)

    def _launch(self, kernels: Module, kernel: str, works: _Works, *arguments: object) -> None:
        turns = works.blocks * works.columns + -(-works.short_blocks * works.columns // works.bundle)
        kernels.launch(kernel, 2 * min(turns, self._clusters), THREADS, SHARED_BYTES, *arguments)

    def _to_int8(self, kernel: str, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Operand:
        out = empty_operand(x, Format.INT8)
        addresses = [pointer(tensor) for tensor in (x, scale, shift, out.data, out.scale)]
        rows = _Rows(*addresses, x.shape[1], 0 if scale is None else scale.stride(0), self.eps)
        warps = -(-x.shape[1] // _WARP_CHANNELS)
        module("int8").launch(kernel, len(x), 32 * warps, 0, rows)
        return out

    def _output(self, pack: Pack, columns: int) -> Tensor:
        return pack.rotation.new_empty(pack.rows, columns, dtype=self.dtype)
