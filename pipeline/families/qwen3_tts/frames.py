"""Makes the next frame of many utterances at once, in CUDA graphs where the kernels allow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment, SideStream, download
from inkmill.pipeline.families.qwen3_tts.config import Config
from inkmill.pipeline.families.qwen3_tts.prefill import PROMPT_ROWS, PromptReader
from inkmill.pipeline.families.qwen3_tts.prompt import Prompt, Recorded
from inkmill.pipeline.families.qwen3_tts.talker import NO_CODE, Sampling, Talker
from inkmill.pipeline.kernels.decode.plain import DecodeKernels
from inkmill.pipeline.kernels.graphs import Graph
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.networks.audio.vocoder import Vocoder

_GRAPH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
_LEAST_FRAMES = 2  # before which the end code is barred


class Spoken(NamedTuple):
    codes: list[int]
    samples: NDArray[np.float32]
    finite: bool
    gpu_seconds: float  # its share of its batch's


@dataclass
class _Batch:
    """Frames that the device has been asked for."""

    rows: Tensor  # each frame's codes, health and samples, which are on the host once `arrival` has passed
    groups: int
    arrival: Moment
    after: tuple[Moment, Moment]  # The device turned to it once both had passed.

    @cached_property
    def frames(self) -> list[Spoken]:
        self.arrival.wait()
        rows = self.rows.numpy()
        codes = rows[:, : self.groups].astype(int).tolist()
        finite = np.isfinite(rows).all(axis=1).tolist()
        seconds = min(map(self.arrival.seconds_since, self.after)) / len(rows)
        return list(map(Spoken, codes, rows[:, self.groups + 1 :], finite, repeat(seconds)))


@dataclass(eq=False)
class Utterance:
    """One part of a speech while it is being said. It owns all its past, so it can join any batch.

    What each frame needs from the host is worked out beforehand, so that a step costs it almost nothing.
    """

    unread: Prompt | None  # its prompt, until its first batch
    # The talker's cache; a row with its next input and the first codes that it has said; the vocoder's
    # cache; and a row with the vocoder's history.
    past: tuple[Tensor, Tensor, Tensor, Tensor]
    tables: NDArray[np.int64]  # [frames, 4, 2]: the address of each of those, and the position in it
    dials: NDArray[np.float32]  # for each frame, a `Sampling` and a uniform random number for each code
    frames: int = 0  # that its caller has taken
    queued: list[tuple[_Batch, int]] = field(default_factory=list)  # the next ones, with their rows

    @property
    def is_at_limit(self) -> bool:
        """Whether its next frame is the last that it may have."""
        return self.frames + 1 == len(self.dials)

    def move_on(self) -> None:
        self.frames += 1
        del self.queued[0]


class FrameMaker:
    """Runs both stages for a batch. A graph's inputs hold all that differs between utterances.

    The talker needs nothing from the vocoder, so it starts on the next frame while that plays this one.
    """

    def __init__(self, config: Config, talker: Talker, vocoder: Vocoder, kernels: DecodeKernels) -> None:
        self.talker = talker
        self.vocoder = vocoder
        self.runs_ahead = kernels.batches
        self._kernels = kernels
        self._at_once = kernels.largest_batch if kernels.batches else 1
        self._groups = config.talker.num_code_groups
        self._width = config.talker.hidden_size
        self._vocabulary = config.talker.vocab_size
        self._graphs: dict[int, tuple[Graph[Tensor], Graph[Tensor]]] = {}
        self._vocoder_stream = SideStream(talker.device)
        self._last_arrival = Moment(talker.device)
        self._reader = PromptReader(talker)
        # The text has all been read by the first frame, so each later input has this in its place.
        self._no_text = talker.embed(torch.tensor([[[config.model.tts_pad_token_id, NO_CODE]]]))[0]
        # It fills a graph's spare rows, and never moves on.
        self._filler = self.open(Prompt([(0, 0)]), None, Sampling(0, 1, 0, 1, 1), 1, np.random.default_rng(0))

    def open(
        self,
        prompt: Prompt,
        recorded: Recorded | None,
        sampling: Sampling,
        frames: int,
        random: np.random.Generator,
    ) -> Utterance:
        """Nothing here waits for the device."""
        position = len(prompt.ids) - 1
        talker_cache = self.talker.stack.new_cache(position + max(frames, PROMPT_ROWS))
        state = talker_cache.new_zeros(1, self._width + self._vocabulary)
        vocoder_cache = self.vocoder.new_cache()
        history = talker_cache.new_zeros(1, self.vocoder.history_size)
        self._vocoder_stream.uses(vocoder_cache, history)  # A frame may be queued when its caller leaves.
        played = 0
        if recorded and recorded.vocoder_cache is not None:
            assert recorded.frames is not None
            assert recorded.vocoder_history is not None
            vocoder_cache.copy_(recorded.vocoder_cache)
            history.copy_(recorded.vocoder_history)
            played = len(recorded.frames)
        past = (talker_cache, state, vocoder_cache, history)
        moves = np.arange(frames)[:, None, None] * np.array([[0, 1], [0, 0], [0, 1], [0, 0]])
        dials = np.empty((frames, len(sampling) + self._groups), dtype=np.float32)
        dials[:, : len(sampling)] = sampling
        dials[:_LEAST_FRAMES, : len(sampling)] = sampling._replace(end_bias=-np.inf)
        dials[:, len(sampling) :] = random.random((frames, self._groups), dtype=np.float32)
        return Utterance(prompt, past, moves + Places.rows(past, [position, 0, played, 0]), dials)

    def record_graphs(self, largest_batch: int) -> None:
        """The largest come first, so that the others fit in their memory."""
        talker_pool = torch.cuda.graph_pool_handle()
        vocoder_pool = torch.cuda.graph_pool_handle()
        self._at_once = largest_batch
        for size in [largest_batch, *(size for size in reversed(_GRAPH_SIZES) if size < largest_batch)]:
            fillers = [self._filler] * size
            dials, tables = (each.to(self.talker.device) for each in _inputs(fillers))
            inputs = (dials, tables[:2])
            talk = Graph(partial(self._talk, fillers, *inputs), inputs, talker_pool)
            inputs = (talk().clone(), tables[2:])
            self._graphs[size] = talk, Graph(partial(self._play, fillers, *inputs), inputs, vocoder_pool)
        self._reader.record_graphs(self._filler.past[0], talker_pool)

    def seconds_for(self, size: int) -> float:
        """How long a frame of so many utterances takes."""
        began = Moment(self.talker.device)
        ended = self._make([self._filler] * size, began).arrival
        ended.wait()
        return ended.seconds_since(began)

    def __call__(self, utterances: Sequence[Utterance]) -> list[Spoken | None]:
        """Each utterance's next frame, which stays its next until its caller has it move on.

        A frame needs nothing from the host that depends on the one before. So with `runs_ahead`, the frame
        after it is queued before the wait, and the GPU stays busy while the host deals with this one. A
        newcomer joins that later batch, which is far cheaper than one of its own, and has no frame yet.
        """
        if not (self.runs_ahead and any(each.queued for each in utterances)):
            self._queue([each for each in utterances if not each.queued])
        due = [each.queued[0] if each.queued else None for each in utterances]
        if self.runs_ahead:
            self._queue([each for each in utterances if len(each.queued) < (1 if each.is_at_limit else 2)])
        return [place[0].frames[place[1]] if place else None for place in due]

    def _queue(self, utterances: Sequence[Utterance]) -> None:
        for start in range(0, len(utterances), self._at_once):
            members = utterances[start : start + self._at_once]
            began = Moment(self.talker.device)
            if newcomers := [each for each in members if each.unread]:
                self._read_prompts(newcomers)
            batch = self._make(members, began)
            for row, utterance in enumerate(members):
                utterance.queued.append((batch, row))

    def _read_prompts(self, utterances: Sequence[Utterance]) -> None:
        prompts = [(each.unread, each.past[0]) for each in utterances if each.unread]
        for utterance, last_row in zip(utterances, self._reader(prompts), strict=True):
            utterance.past[1][0, : self._width] = last_row
            utterance.unread = None

    def _make(self, utterances: Sequence[Utterance], began: Moment) -> _Batch:
        count = len(utterances)
        device = self.talker.device
        talk: Callable[[Tensor, Tensor], Tensor]
        play: Callable[[Tensor, Tensor], Tensor]
        if self._graphs:
            size = min(size for size in self._graphs if size >= count)
            talk, play = self._graphs[size]
            padded = [*utterances, *[self._filler] * (size - count)]
            dials, tables = (each.pin_memory() for each in _inputs(padded))
        else:
            talk = partial(self._talk, utterances)
            play = partial(self._play, utterances)
            dials, tables = (each.to(device) for each in _inputs(utterances))
            self._vocoder_stream.uses(tables)
        chosen = talk(dials, tables[:2]).clone()  # The next replay overwrites the graph's own.
        self._vocoder_stream.uses(chosen)
        with self._vocoder_stream.following():
            rows = download(play(chosen, tables[2:])[:count])
            batch = _Batch(rows, self._groups, Moment(device), (began, self._last_arrival))
        self._last_arrival = batch.arrival
        return batch

    def _talk(self, utterances: Sequence[Utterance], dials: Tensor, tables: Tensor) -> Tensor:
        """A row of codes and health for each utterance, whose talker moves on by that frame."""
        caches, states = _places(utterances, tables, first=0)
        x, said = self._kernels.load_rows(states).split([self._width, self._vocabulary], dim=1)
        codes, health = self.talker.next_codes(x.contiguous()[:, None], caches, said, dials)
        said = said.scatter(1, codes[:, :1], 1)
        x = self._no_text + self.talker.codebooks(codes)
        self._kernels.store_rows(states, torch.cat([x, said], dim=1))
        return torch.cat([codes.float(), health], dim=1)

    def _play(self, utterances: Sequence[Utterance], chosen: Tensor, tables: Tensor) -> Tensor:
        """The talker's rows with their samples added. Each utterance's vocoder moves on by that frame."""
        caches, histories = _places(utterances, tables, first=2)
        codes = chosen[:, None, : self._groups].long()
        samples, history = self.vocoder(codes, caches, self._kernels.load_rows(histories))
        self._kernels.store_rows(histories, history)
        return torch.cat([chosen, samples], dim=1)


def _places(utterances: Sequence[Utterance], tables: Tensor, first: int) -> list[Places]:
    """For each table, from that member of the utterances' pasts on."""
    pasts = list(zip(*(each.past for each in utterances), strict=True))
    positions = _inputs(utterances)[1][..., 1].tolist()
    return list(map(Places, pasts[first:], positions[first:], tables))


def _inputs(utterances: Sequence[Utterance]) -> tuple[Tensor, Tensor]:
    """The dials and the four tables for the first frame of each that is not yet queued."""
    frames = [(each, each.frames + len(each.queued)) for each in utterances]
    dials = np.array([each.dials[frame] for each, frame in frames])
    tables = np.array([each.tables[frame] for each, frame in frames])
    return torch.from_numpy(dials), torch.from_numpy(tables.swapaxes(0, 1).copy())
