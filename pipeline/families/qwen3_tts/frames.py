"""Makes the next frame of many utterances at once, in one CUDA graph where the kernels allow it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment, download
from inkmill.pipeline.families.qwen3_tts.config import Config
from inkmill.pipeline.families.qwen3_tts.prompt import Prompt, Recorded
from inkmill.pipeline.families.qwen3_tts.talker import MAX_BATCH, Sampling, Talker
from inkmill.pipeline.kernels.decode.plain import DecodeKernels
from inkmill.pipeline.kernels.graphs import Graph
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.networks.audio.vocoder import Vocoder

_GRAPH_SIZES = (MAX_BATCH, 24, 16, 12, 8, 4, 2, 1)  # the largest first, so that the others fit in its memory
PROMPT_ROWS = 128  # that one replay reads
_LEAST_FRAMES = 2  # before which the end code is barred


class _Queued(NamedTuple):
    """A frame that the device has been asked for."""

    row: Tensor  # its codes and samples, which are on the host once `arrival` has passed
    state: Tensor
    arrival: Moment


@dataclass(eq=False)
class Utterance:
    """One part of a speech while it is being said. It owns all its past, so it can join any batch."""

    talker_cache: Tensor
    vocoder_cache: Tensor
    talker_start: int  # the positions of its first frame in those caches
    vocoder_start: int
    state: Tensor  # the talker's next input, the first codes that it has said, and the vocoder's history
    text: Tensor  # what is added to that input in each frame; the last row serves from then on
    sampling: Sampling
    uniforms: NDArray[np.float32]  # [frames, codes]
    frames: int = 0
    queued: dict[int, _Queued] = field(default_factory=dict)  # by their numbers


class Spoken(NamedTuple):
    codes: list[int]
    samples: NDArray[np.float32]
    finite: bool
    state: Tensor


class FrameMaker:
    """Runs both stages for a batch. A graph's inputs hold all that differs between utterances."""

    def __init__(self, config: Config, talker: Talker, vocoder: Vocoder, kernels: DecodeKernels) -> None:
        self.talker = talker
        self.vocoder = vocoder
        self.runs_ahead = kernels.batches
        self._batches = kernels.batches
        self._groups = config.talker.num_code_groups
        self._width = config.talker.hidden_size
        self._vocabulary = config.talker.vocab_size
        self._graphs: dict[int, Graph[tuple[Tensor, Tensor]]] = {}
        self._prefill: Graph[Tensor] | None = None
        blank = torch.zeros(1, self._width, dtype=talker.dtype, device=talker.device)
        # It fills a graph's spare rows, and never moves on.
        self._filler = self.open(
            Prompt(blank, blank), None, Sampling(0, 1, 0, 1, 1), 1, np.random.default_rng(0)
        )

    def open(
        self,
        prompt: Prompt,
        recorded: Recorded | None,
        sampling: Sampling,
        frames: int,
        random: np.random.Generator,
    ) -> Utterance:
        """Read a prompt, all but its last row, which is the first frame's input."""
        start = len(prompt.rows) - 1
        talker_cache = self.talker.stack.new_cache(start + max(frames, PROMPT_ROWS))
        self._read(prompt.rows[:-1], talker_cache)
        last = prompt.rows[-1]
        vocoder_cache = self.vocoder.new_cache()
        history = last.new_zeros(self.vocoder.history_size)
        played = 0
        if recorded and recorded.vocoder_cache is not None:
            assert recorded.frames is not None
            assert recorded.vocoder_history is not None
            vocoder_cache.copy_(recorded.vocoder_cache)
            history = recorded.vocoder_history
            played = len(recorded.frames)
        return Utterance(
            talker_cache,
            vocoder_cache,
            start,
            played,
            state=torch.cat([last, last.new_zeros(self._vocabulary), history]),
            text=torch.cat([torch.zeros_like(last)[None], prompt.trailing]),
            sampling=sampling,
            uniforms=random.random((frames, self._groups), dtype=np.float32),
        )

    def record_graphs(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        rows = self._filler.text.new_zeros(1, PROMPT_ROWS, self._width)
        places = Places.of([self._filler.talker_cache], [0])
        self._prefill = Graph(partial(self.talker.stack, rows, places), (places.table, rows), pool)
        for size in _GRAPH_SIZES:
            utterances = [self._filler] * size
            states, dials, tables = self._upload(utterances)
            forward = partial(self._forward, utterances, states, dials, tables)
            self._graphs[size] = Graph(forward, (dials, tables, states), pool)

    def __call__(self, utterances: Sequence[Utterance]) -> list[Spoken]:
        """Each utterance's next frame. No utterance moves on until its caller gives it the new state.

        A frame needs nothing from the host that depends on the one before. So with `runs_ahead`, the frame
        after it is queued before the wait, and the GPU stays busy while the host deals with this one.
        """
        self._queue(utterances)
        if self.runs_ahead:
            self._queue([_moved_on(each) for each in utterances if each.frames + 1 < len(each.uniforms)])
        return [self._collect(utterance) for utterance in utterances]

    def _queue(self, utterances: Sequence[Utterance]) -> None:
        waiting = [utterance for utterance in utterances if utterance.frames not in utterance.queued]
        size = MAX_BATCH if self._batches else 1
        for start in range(0, len(waiting), size):
            self._run(waiting[start : start + size])

    def _collect(self, utterance: Utterance) -> Spoken:
        utterance.queued.pop(utterance.frames - 1, None)
        queued = utterance.queued[utterance.frames]
        queued.arrival.wait()
        row = queued.row.numpy()
        codes = row[: self._groups].astype(int).tolist()
        return Spoken(codes, row[self._groups + 1 :], bool(np.isfinite(row).all()), queued.state)

    def _read(self, rows: Tensor, cache: Tensor) -> None:
        """Put the keys and values of a prompt's rows into a new cache."""
        for start in range(0, len(rows), PROMPT_ROWS):
            piece = rows[None, start : start + PROMPT_ROWS]
            if not self._prefill:
                self.talker.stack(piece, Places.of([cache], [start]))
                continue
            # The rows past the end are zeros. No row attends to them, and frames overwrite their keys.
            self._prefill.inputs[-1].zero_()[:, : piece.shape[1]] = piece
            self._prefill(torch.tensor(Places.rows([cache], [start])))

    def _run(self, utterances: Sequence[Utterance]) -> None:
        count = len(utterances)
        if self._graphs:
            size = min(size for size in self._graphs if size >= count)
            graph = self._graphs[size]
            pieces, dials, tables = self._gather([*utterances, *[self._filler] * (size - count)])
            torch.cat(pieces, out=graph.inputs[-1])
            results, new_states = graph(dials.pin_memory(), tables.pin_memory())
        else:
            results, new_states = self._forward(utterances, *self._upload(utterances))
        kept = new_states[:count].clone().unbind()
        rows = download(results[:count]).unbind()
        arrival = Moment(self.talker.device)
        for utterance, row, state in zip(utterances, rows, kept, strict=True):
            utterance.queued[utterance.frames] = _Queued(row, state, arrival)

    def _gather(self, utterances: Sequence[Utterance]) -> tuple[list[Tensor], Tensor, Tensor]:
        """The utterances' states in pieces, their sampling settings (dials), and their caches' addresses."""
        pieces = []
        dials = np.empty((len(utterances), len(Sampling._fields) + self._groups), dtype=np.float32)
        for row, utterance in zip(dials, utterances, strict=True):
            pieces += [utterance.text[min(utterance.frames, len(utterance.text) - 1)], utterance.state]
            sampling = utterance.sampling
            if utterance.frames < _LEAST_FRAMES:
                sampling = sampling._replace(end_bias=-np.inf)
            row[: len(sampling)] = sampling
            row[len(sampling) :] = utterance.uniforms[utterance.frames]
        tables = [Places.rows(caches, positions) for caches, positions in _places(utterances)]
        return pieces, torch.from_numpy(dials), torch.tensor(tables)

    def _upload(self, utterances: Sequence[Utterance]) -> tuple[Tensor, Tensor, Tensor]:
        pieces, dials, tables = self._gather(utterances)
        return torch.cat(pieces), dials.to(self.talker.device), tables.to(self.talker.device)

    def _forward(
        self, utterances: Sequence[Utterance], states: Tensor, dials: Tensor, tables: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One row of codes and samples for each utterance, and its new state."""
        talker_places, vocoder_places = (
            Places(caches, positions, table)
            for (caches, positions), table in zip(_places(utterances), tables, strict=True)
        )
        sizes = [self._width, self._width, self._vocabulary, self.vocoder.history_size]
        text, sound, said, history = states.view(len(utterances), -1).split(sizes, dim=1)
        codes, health = self.talker.next_codes((text + sound)[:, None], talker_places, said, dials)
        samples, history = self.vocoder(codes[:, None], vocoder_places, history)
        said = said.scatter(1, codes[:, :1], 1)
        results = torch.cat([codes.float(), health, samples], dim=1)
        return results, torch.cat([self.talker.codebooks(codes), said, history], dim=1)


def _moved_on(utterance: Utterance) -> Utterance:
    """The utterance as it will be after its next frame. Both share their caches and their queued frames."""
    return replace(utterance, frames=utterance.frames + 1, state=utterance.queued[utterance.frames].state)


def _places(utterances: Sequence[Utterance]) -> list[tuple[list[Tensor], list[int]]]:
    """The caches and the positions in them, first for the talker and then for the vocoder."""
    return [
        (
            [each.talker_cache for each in utterances],
            [each.talker_start + each.frames for each in utterances],
        ),
        (
            [each.vocoder_cache for each in utterances],
            [each.vocoder_start + each.frames for each in utterances],
        ),
    ]
