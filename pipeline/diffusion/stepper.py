"""Launches a step's forward pass so that the GPU never waits for the host, and the host stays close."""

from collections.abc import Sequence

from torch import Tensor

from inkmill.pipeline.families.qwen_image_21.transformer import Modulation, Transformer
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.pack import Lane, Pack
from inkmill.pipeline.timeline import Moment

GRAPH_ROWS = 2048  # above this, launches take a small part of a step's time


class Stepper:
    def __init__(self, transformer: Transformer) -> None:
        self._transformer = transformer
        self._graphs = Graphs(transformer.kernels, self._forward)
        self._last: tuple[Sequence[Lane], Pack] | None = None

    def record_graphs(self) -> None:
        model = self._transformer
        for rows in range(GRAPH_ROWS, 0, -model.kernels.block_rows):
            self._graphs.record(*model.blank_pass(rows))

    def velocities(
        self, lanes: Sequence[Lane], latents: Sequence[Tensor], modulations: Sequence[Tensor]
    ) -> tuple[list[Tensor], Moment]:
        """Each lane's velocity, and the moment to wait for before choosing the next step's lanes."""
        model, depth = self._transformer, len(self._transformer.layers)
        if self._last is None or self._last[0] != lanes:
            self._last = lanes, model.pack(lanes)
        _, pack = self._last
        x = model.gather(
            pack, [model.embed_image(rows, lane.adapter) for rows, lane in zip(latents, lanes, strict=True)]
        )
        stacked = pack.per_block(modulations)
        modulation = Modulation(*stacked.unbind(1))
        if self._graphs.covers(pack):
            nearly_done = Moment(model.device)
            (x,) = self._graphs(pack, x, stacked)
        else:
            most = depth * 3 // 4
            model.advance(x, modulation, pack, range(most))
            nearly_done = Moment(model.device)
            model.advance(x, modulation, pack, range(most, depth))
        return model.read_out(x, modulation, pack), nearly_done

    def forget(self) -> None:
        """Let go of the last step's prefixes."""
        self._last = None

    def _forward(self, pack: Pack, x: Tensor, modulation: Tensor) -> list[Tensor]:
        model = self._transformer
        model.advance(x, Modulation(*modulation.unbind(1)), pack, range(len(model.layers)))
        return [x]
