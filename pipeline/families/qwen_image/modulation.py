"""Turns timesteps into every layer's modulation.

That takes a third of the transformer's weights, and depends on nothing but the time. So on a GPU those
weights stay in host memory, and are fetched only for a timestep that no recent job has had.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.families.qwen_image.config import BLOCKS, MODULATION_ROWS, STREAMS, TransformerConfig
from inkmill.pipeline.kernels.operands import Adapter, Operand
from inkmill.pipeline.networks.dit.positions import Positions
from inkmill.pipeline.networks.matrices import MatrixLoader, fetched, linear, on_host
from inkmill.pipeline.weights.layouts import Layout

# A library may round by the row count, so timesteps are always computed this many at a time.
_GPU_ROWS = 64
_CPU_ROWS = 1


class Table(NamedTuple):
    """All the modulation of one timestep, in the working precision."""

    blocks: Tensor  # [streams, layers, MODULATION_ROWS, width]
    output: Tensor  # [2, width]: the last norm's scale and shift

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.output.nbytes


class Modulations:
    """Computes each timestep's modulation once, and keeps it for later jobs."""

    def __init__(
        self,
        config: TransformerConfig,
        layouts: Mapping[str, Layout],
        loader: MatrixLoader,
        positions: Positions,
        cache: Cache,
    ) -> None:
        self._config = config
        self._positions = positions
        self._cache = cache
        self._device = loader.device
        self._dtype = loader.kernels.dtype
        self._time_in, self._time_out, self._output = (
            loader.small(name, layouts[name], biased=True)
            for name in ("time_in", "time_out", "output_modulation")
        )
        self._layouts = layouts
        self._loader = loader
        self._layers: list[list[Operand]] = []

    def load_layer(self, index: int) -> None:
        """It is called between the blocks' own matrices, so that the checkpoint is read in order."""
        names = (f"{BLOCKS}.{index}.{stream}.modulation" for stream in STREAMS)
        self._layers.append(
            [on_host(self._loader.small(name, self._layouts[name], biased=True)) for name in names]
        )

    @property
    def table_bytes(self) -> int:
        config = self._config
        return (len(STREAMS) * config.num_layers * MODULATION_ROWS + 2) * config.width * self._dtype.itemsize

    def tables(self, timesteps: Tensor, adapter: Adapter | None) -> list[Table]:
        """A table for each of `timesteps`, which are on the host. All owners share them in the cache."""
        if adapter and not any(
            name.startswith("time_") or name.endswith("modulation") for name in adapter.updates
        ):
            adapter = None
        # The model rounds a timestep to its own precision first, so in bf16 near schedules share most tables.
        rounded: list[float] = timesteps.to(self._dtype).tolist()
        keys = {time: ("modulation", time, adapter.digest if adapter else None) for time in rounded}
        known = {time: self._cache.find(key) for time, key in keys.items() if key in self._cache}
        missing = [time for time in keys if time not in known]
        for time, table in zip(missing, self._compute(missing, adapter), strict=True):
            known[time] = self._cache.keep(keys[time], table)
        return [known[time] for time in rounded]

    def _compute(self, timesteps: Sequence[float], adapter: Adapter | None) -> list[Table]:
        if not timesteps:
            return []
        config = self._config
        count = len(timesteps)
        rows = _CPU_ROWS if self._device.type == "cpu" else _GPU_ROWS
        padded = upload(functional.pad(torch.tensor(timesteps), (0, -count % rows)), self._device)
        times = [self._embed(chunk, adapter) for chunk in padded.split(rows)]

        def modulation(matrix: Operand) -> Tensor:
            return torch.cat([linear(time, matrix, adapter) for time in times])[:count].view(
                count, -1, config.width
            )

        output = modulation(self._output)
        blocks = output.new_empty(count, len(STREAMS), config.num_layers, MODULATION_ROWS, config.width)
        for index, streams in enumerate(self._layers):
            for stream, matrix in enumerate(streams):
                blocks[:, stream, index] = modulation(fetched(matrix, self._device))
        # Copies, so that the cache frees each one's memory when it drops it.
        return [Table(blocks[index].clone(), output[index].clone()) for index in range(count)]

    def _embed(self, timesteps: Tensor, adapter: Adapter | None) -> Tensor:
        time = linear(self._positions.time(timesteps, self._dtype), self._time_in, adapter)
        return functional.silu(linear(functional.silu(time), self._time_out, adapter))
