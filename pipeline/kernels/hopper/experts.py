"""The experts' products on Hopper. The routing is that of `fused`."""

import ctypes

from torch import Tensor

from inkmill.pipeline.kernels.cuda_driver import tensor_map
from inkmill.pipeline.kernels.experts import Bank, Routing
from inkmill.pipeline.kernels.hopper.modules import SHARED_BYTES, THREADS, fields, module, pointer
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.triton.experts import FusedExperts, SortedRouting, processors


class _Grouped(ctypes.Structure):
    _fields_ = fields(ctypes.c_void_p, "x row_scales column_scales out order starts") + fields(
        ctypes.c_int, "experts columns inner_bytes parts_per_row"
    )


class HopperExperts(FusedExperts):
    arranged = True

    def _grouped(self, x: Operand, bank: Bank, routing: Routing, out: Tensor, gated: bool) -> None:
        assert isinstance(routing, SortedRouting)
        experts, columns, inner = bank.matrices.data.shape
        inner_bytes = inner * x.data.element_size()
        if columns % 512 or inner_bytes % 128:
            super()._grouped(x, bank, routing, out, gated)
            return
        tensors = (x.data, x.scale, bank.matrices.scale, out, routing.order, routing.starts[bank.first :])
        sizes = (experts, columns, inner_bytes, routing.experts.shape[1] if gated else 1)
        module("experts", x.format).launch(
            "expert_swiglu" if gated else "expert_project",
            processors(out.device) // 2 * 2,
            THREADS,
            SHARED_BYTES,
            tensor_map(bank.matrices.data),
            _Grouped(*map(pointer, tensors), *sizes),
        )
