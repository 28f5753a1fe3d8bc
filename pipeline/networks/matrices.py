"""Turns a checkpoint's linear layers into the matrices that the kernels read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.arena import held_once, lodged
from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.kernels.formats import Format, KeptLayers
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Adapter, FullUpdate, Operand, Term, Update
from inkmill.pipeline.weights.layouts import Layout
from inkmill.pipeline.weights.stored import Weights

Reorder = Callable[[str, Tensor], Tensor]  # Given a layer's name, it puts that layer's rows in another order.


def _as_stored(_layer: str, rows: Tensor) -> Tensor:
    return rows


@dataclass(frozen=True)
class MatrixLoader:
    """Loads one network's matrices. Those of its blocks take the operator's number format."""

    weights: Weights
    device: torch.device
    kernels: Kernels
    wanted: Format = Format.FULL
    kept: KeptLayers = field(default_factory=KeptLayers)
    reorder: Reorder = _as_stored
    lodges: bool = False  # The blocks' matrices are final as `streams` gives them.
    in_blocks: dict[str, Format] = field(default_factory=dict)  # the matrices that `streams` has loaded

    def small(self, name: str, layout: Layout, biased: bool = False) -> Operand:
        """A matrix outside the blocks, which stays in the working precision."""
        return self._stacked(name, layout, Format.FULL, biased)

    def streams(self, layouts: Mapping[str, Layout], biased: bool = False) -> list[Operand]:
        """A block's matrix for each stream. They read the same activations, so they share one format."""
        layers = [layer for layout in layouts.values() for layer in layout.parts]
        form = self.kept.format_for(self.wanted, *layers)
        self.in_blocks.update(dict.fromkeys(layouts, form))
        stacked = (self._stacked(name, layout, form, biased) for name, layout in layouts.items())
        arranged = [matrix._replace(data=self.kernels.arrange(matrix.data)) for matrix in stacked]
        return list(map(on_device, arranged)) if self.lodges else arranged

    def place(self, adapter: Adapter) -> Adapter:
        """Bring an adapter from the host, in the form that each of its products reads."""
        updates: dict[str, Update | FullUpdate] = {}
        for name, update in adapter.updates.items():
            if isinstance(update, FullUpdate):
                updates[name] = FullUpdate(update.shape, [self._placed(term) for term in update.terms])
                continue
            down = upload(update.down.data, self.device)
            up = upload(update.up, self.device)
            if name in self.in_blocks:
                up = self.kernels.arrange(up)
            updates[name] = Update(self.kernels.operand(down, self.in_blocks.get(name, Format.FULL)), up)
        return Adapter(adapter.digest, updates)

    def vector(self, name: str, length: int) -> Tensor:
        return self.reorder(name.rpartition(".")[0], self.weights.take(name, length).to(self.device))

    def _placed(self, term: Term) -> Term:
        first, second = (
            [upload(factor, self.device) for factor in side] for side in (term.first, term.second)
        )
        return term._replace(first=first, second=second)

    def _stacked(self, name: str, layout: Layout, form: Format, biased: bool) -> Operand:
        parts = [self._layer(layer, columns, layout.inner, form) for layer, columns in layout.parts.items()]
        scales = [part.scale for part in parts if part.scale is not None]
        bias = None
        if biased:
            bias = torch.cat(
                [self.vector(f"{layer}.bias", columns) for layer, columns in layout.parts.items()]
            )
        data = parts[0].data if len(parts) == 1 else torch.cat([part.data for part in parts])
        return Operand(data, torch.cat(scales) if scales else None, name, bias)

    def _layer(self, layer: str, columns: int, inner: int, form: Format) -> Operand:
        name = f"{layer}.weight"
        stored = self.weights.take_rotated(name, columns, inner) if form is Format.INT8 else None
        if stored is not None:
            data, scale = (self.reorder(layer, tensor.to(self.device)) for tensor in stored)
            return Operand(data, scale)
        weight = self.weights.take(name, columns, inner).to(self.device)
        return self.kernels.operand(self.reorder(layer, weight), form)


def linear(x: Tensor, matrix: Operand, adapter: Adapter | None) -> Tensor:
    """A small product outside the blocks. cuBLAS splits these by row count, so images never share one."""
    y = functional.linear(x, matrix.data, matrix.bias)
    if adapter and matrix.name in adapter.updates:
        update = adapter.updates[matrix.name]
        if isinstance(update, FullUpdate):
            return y.addmm_(x, update.matrix().T)
        y.addmm_(functional.linear(x, update.down.data), update.up.T)
    return y


def on_host(matrix: Operand) -> Operand:
    """Move a matrix's values to pinned memory, from which a GPU can fetch them at the link's full speed."""
    if matrix.data.device.type == "cpu":
        return matrix
    return matrix._replace(data=held_once(matrix.data, _pinned))


def _pinned(values: Tensor) -> Tensor:
    return torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)


def on_device(matrix: Operand) -> Operand:
    return matrix._replace(data=lodged(matrix.data))


def fetched(matrix: Operand, device: torch.device) -> Operand:
    return matrix._replace(data=matrix.data.to(device, non_blocking=True))
