"""Ulysses sequence parallelism: ranks share out the rows for products, and the heads for attention."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor, distributed
from torch.nn import functional

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.pack import Lane, Pack
from inkmill.pipeline.networks.dit.blocks import Block, Blocks


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place in torch.distributed's default group."""

    rank: int
    size: int
    device: torch.device

    def exchange(self, parts: Tensor) -> Tensor:
        """Send rank i the i-th of `parts`, and get one from each."""
        received = parts.new_empty(parts.shape)
        distributed.all_to_all_single(received, parts.contiguous())
        return received

    def total(self, own: Tensor) -> Tensor:
        """The sum of every rank's tensor, in one order whatever its size."""
        return self.exchange(own.expand(self.size, *own.shape)).sum(dim=0)

    def least(self, value: int) -> int:
        held = torch.tensor(value, device=self.device)
        distributed.all_reduce(held, distributed.ReduceOp.MIN)
        return int(held)


@dataclass(eq=False, kw_only=True)
class _Share(Pack):
    """One rank's rows: an equal share of every lane, so that all ranks have the same layout."""

    whole: Pack
    to_whole: Tensor  # for each of the whole pack's rows, its place among all the ranks' rows
    to_shares: Tensor  # and the reverse. Padding, on either side, repeats a row of its own lane.


class ShardedBlocks(Blocks):
    """Every rank calls the same methods with the same arguments. Each keeps its own heads of every prefix."""

    def __init__(self, layers: Sequence[Block], kernels: Kernels, group: ProcessGroup) -> None:
        super().__init__(layers, kernels)
        self._group = group

    def _attended_shape(self, pack: Pack) -> tuple[int, int]:
        assert isinstance(pack, _Share)
        return pack.whole.lanes[0].rows, self.shape.width // self._group.size

    def _own(self, rows: Tensor) -> Tensor:
        share = -(-len(rows) // self._group.size)
        padded = functional.pad(rows, (0, 0, 0, share * self._group.size - len(rows)))
        return padded[self._group.rank * share :][:share]

    def pack(self, lanes: Sequence[Lane]) -> Pack:
        whole = super().pack(lanes)
        own = super().pack([replace(lane, rotation=self._own(lane.rotation), prefix=()) for lane in lanes])
        to_whole, to_shares, ranks = [], [], torch.arange(self._group.size)[:, None]
        for lane, share, rows, own_rows in zip(
            lanes, own.lanes, whole.padded_spans, own.padded_spans, strict=True
        ):
            token = torch.arange(rows.stop - rows.start).clamp(max=lane.rows - 1)
            to_whole.append(token // share.rows * own.rows + own_rows.start + token % share.rows)
            token = ranks * share.rows + torch.arange(own_rows.stop - own_rows.start)
            to_shares.append(rows.start + token.clamp(max=lane.rows - 1))
        forth, back = (
            upload(torch.cat(places, dim=-1).flatten(), self._group.device)
            for places in (to_whole, to_shares)
        )
        layout = {each.name: getattr(own, each.name) for each in fields(own)}
        return _Share(**layout, whole=whole, to_whole=forth, to_shares=back)

    def gather(self, pack: Pack, embeddings: Sequence[Tensor]) -> Tensor:
        return super().gather(pack, [self._own(rows) for rows in embeddings])

    def _to_heads(self, qkv: Tensor, pack: Pack) -> Tensor:
        assert isinstance(pack, _Share)
        by_rank = qkv.view(len(qkv), 3, self._group.size, -1).permute(2, 0, 1, 3)
        return self._group.exchange(by_rank).flatten(0, 1).flatten(1).index_select(0, pack.to_whole)

    def _attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor:
        assert isinstance(pack, _Share)
        by_rank = super()._attend(qkv, pack.whole, layer).index_select(0, pack.to_shares)
        return (
            self._group.exchange(by_rank.view(self._group.size, pack.rows, -1))
            .transpose(0, 1)
            .flatten(1)
            .contiguous()
        )

    def whole(self, own: Tensor, rows: int) -> Tensor:
        """Every rank gets every velocity, and so takes the same Euler step."""
        return self._group.exchange(own.expand(self._group.size, -1, -1)).flatten(0, 1)[:rows]
