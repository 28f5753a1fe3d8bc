"""Reads prompts into the talker's caches.

Each call of torch lets go of the GIL, and in a busy worker waits to have it back. So the prompts of all who
join a batch are read together, in a number of calls that hardly grows with theirs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inkmill.pipeline.families.qwen3_tts.prompt import Prompt
from inkmill.pipeline.families.qwen3_tts.talker import NO_CODE, Talker
from inkmill.pipeline.kernels.graphs import Graph
from inkmill.pipeline.kernels.pack import Places

PROMPT_ROWS = 128  # that are read at once where there are no graphs
_PIECE_ROWS = 16  # Graphs read prompts in pieces of this length, of any mix of utterances.
_GRAPH_PIECES = (2, 4, 6, 8, 12, 16, 24, 32)


class PromptReader:
    def __init__(self, talker: Talker) -> None:
        self._talker = talker
        self._graphs: dict[int, Graph[Tensor]] = {}

    def record_graphs(self, spare_cache: Tensor, pool: Any) -> None:
        """The pieces that a graph has to spare are written into `spare_cache`."""
        self._spare_place = Places.rows([spare_cache], [0])
        for count in reversed(_GRAPH_PIECES):
            pieces = self._talker.embed(torch.zeros(count, _PIECE_ROWS, 2, dtype=torch.int64))
            places = Places.of([spare_cache] * count, [0] * count)
            read = partial(self._talker.stack, pieces, places)
            self._graphs[count] = Graph(read, (places.table, pieces), pool)

    def __call__(self, prompts: Sequence[tuple[Prompt, Tensor]]) -> list[Tensor]:
        """Put each prompt's keys and values into its cache, and give its last row."""
        ids: list[tuple[int, int]] = []
        spans = []
        for prompt, _ in prompts:
            spans.append(slice(len(ids), len(ids) + len(prompt.ids)))
            # No row attends to the padding, and frames overwrite its keys.
            ids += prompt.ids + [(0, NO_CODE)] * (-len(prompt.ids) % _PIECE_ROWS)
        pieces = self._talker.embed(torch.from_numpy(np.array(ids).reshape(-1, _PIECE_ROWS, 2)))
        rows = pieces.flatten(0, 1)
        table = []
        for (prompt, cache), span in zip(prompts, spans, strict=True):
            for start, vectors in prompt.vectors.items():
                rows.narrow(0, span.start + start, len(vectors)).add_(vectors)
            if self._graphs:
                table += [[cache.data_ptr(), start] for start in range(0, len(prompt.ids), _PIECE_ROWS)]
            else:
                self._read_alone(rows[span], cache)
        self._replay(pieces, table)
        return [rows[span.stop - 1] for span in spans]

    def _read_alone(self, rows: Tensor, cache: Tensor) -> None:
        for start in range(0, len(rows), PROMPT_ROWS):
            self._talker.stack(rows[None, start : start + PROMPT_ROWS], Places.of([cache], [start]))

    def _replay(self, pieces: Tensor, table: list[list[int]]) -> None:
        most = _GRAPH_PIECES[-1]
        for start in range(0, len(table), most):
            entries = table[start : start + most]
            size = min(size for size in _GRAPH_PIECES if size >= len(entries))
            graph = self._graphs[size]
            graph.inputs[-1][: len(entries)] = pieces[start : start + most]
            graph(torch.tensor(entries + self._spare_place * (size - len(entries))).pin_memory())
