"""Writes many jobs' texts at once, one token at a time, between other jobs' steps."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment, download, upload
from inkmill.pipeline.kernels.graphs import Graph
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack, Places, Segment, lay_out
from inkmill.pipeline.kernels.select import few_row_kernels
from inkmill.pipeline.networks.language.model import LanguageModel, Prefix, VisionFeatures
from inkmill.pipeline.networks.language.passes import NextTokens
from inkmill.pipeline.networks.language.sampling import Sampling, sample
from inkmill.pipeline.networks.language.tokenizer import TokenChunks

_BATCHES = (16, 8, 4, 2, 1)  # The largest is first, so that the others' graphs fit in its memory.


class Vocabulary(Protocol):
    @property
    def stop_tokens(self) -> Collection[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class _Pending(NamedTuple):
    """The token that the device is choosing."""

    position: int  # Its rotary position, which may be less than its place in the cache after a picture.
    on_device: Tensor
    on_host: Tensor  # once `arrival` has passed
    arrival: Moment


@dataclass(eq=False)
class Writing:
    """One job's text, as far as it has been written."""

    prompt: TokenChunks
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    stops: Collection[int] = ()  # in place of the vocabulary's
    forced: Mapping[int, int] = field(default_factory=dict)  # what must follow a token, the first time
    prompt_tokens: int = 0
    ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    cache: Tensor | None = None  # [positions, layers, 2, key_heads, head_dim], with room for the whole text
    cached: int = 0  # the positions that are filled
    pending: _Pending | None = None

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None

    def settings(self, ahead: int = 0) -> list[float]:
        """What `sample` needs for the token that comes so far past the cache's end."""
        return [*self.sampling, random.Random(f"{self.seed} {self.cached + ahead}").random()]

    @property
    def imposed(self) -> int | None:
        """The token that must come next, whatever the device chose."""
        if self.ids and self.ids[-1] in self.forced and self.ids.count(self.ids[-1]) == 1:
            return self.forced[self.ids[-1]]
        return None


class Writer:
    """Writes rewrites of prompts, and answers to them. A text's tokens never depend on the others."""

    def __init__(self, model: LanguageModel, template: Vocabulary, graphs: bool = True) -> None:
        self.template = template
        self._model = model
        self._kernels = few_row_kernels(model.kernels)
        # A library's product rounds differently for each size of batch, so plain kernels get one text.
        sizes = (1,) if self._kernels is model.kernels else _BATCHES
        self._packs = {size: self._pack(size) for size in sizes}
        self._graphs: dict[int, Graph[Tensor]] = {}
        if graphs and sizes == _BATCHES and model.device.type == "cuda" and not model.decoder.offloaded:
            self._record_graphs()

    def begin(self, writing: Writing, pictures: Sequence[VisionFeatures]) -> None:
        """Read a prompt whose chunks have these pictures between them, and start."""
        parts: list[Prefix] = []
        for ids, picture in zip(writing.prompt[:-1], pictures, strict=True):
            parts.append(self._model.read([ids, picture], parts)[1])
        states, last = self._model.read([writing.prompt[-1]], parts)
        self.start(writing, [*parts, last], states)

    def start(self, writing: Writing, parts: Sequence[Prefix], states: Tensor) -> None:
        """Have the device choose the first token after these parts, of which the last gave `states`."""
        model = self._model
        lengths = [part.segment.tokens for part in parts]
        writing.prompt_tokens = writing.cached = sum(lengths)
        writing.cache = self._new_cache(writing.cached + writing.max_tokens)
        for part, room in zip(parts, writing.cache[: writing.cached].flatten(3).split(lengths), strict=True):
            room[:, :, 0] = part.segment.keys.data.transpose(0, 1)
            room[:, :, 1] = part.segment.values.data.transpose(0, 1)
        settings = upload(torch.tensor([writing.settings()]), model.device)
        (token,) = sample(model.logits(states[-1:], self._kernels), settings)
        writing.pending = _Pending(parts[-1].end_position, token, download(token), Moment(model.device))

    def advance(self, writings: Sequence[Writing]) -> None:
        """Have the device go on from each text's pending token, and only then wait for that token.

        So the device never idles, at the price of one spare pass after a stop. No text changes until every
        pass is queued, so a call that fails can be made again.
        """
        pending = {writing: writing.pending for writing in writings if writing.pending}
        going = [pair for pair in pending.items() if len(pair[0].ids) + 1 < pair[0].max_tokens]
        most = max(self._packs)
        chosen: dict[Writing, _Pending] = {}
        for start in range(0, len(going), most):
            chosen |= self._choose(going[start : start + most])
        for writing, last in pending.items():
            last.arrival.wait()
            self._append(writing, int(last.on_host) if writing.imposed is None else writing.imposed)
            writing.pending = None if writing.ended else chosen[writing]
            writing.cached += not writing.ended

    def written(self, writing: Writing, prompt: Prefix) -> Prefix:
        """The keys and values of an ended text, to read on from. They lack the token that ended it."""
        assert writing.cache is not None
        rows = writing.cache[writing.prompt_tokens : writing.cached].flatten(3).permute(2, 1, 0, 3)
        keys, values = (KvTensor(side.contiguous()) for side in rows)
        return Prefix(Segment(keys, values), prompt.end_position + rows.shape[2])

    def _append(self, writing: Writing, token: int) -> None:
        if token in (writing.stops or self.template.stop_tokens):
            writing.finish_reason = "stop"
        else:
            writing.ids.append(token)
            writing.finish_reason = "length" if len(writing.ids) >= writing.max_tokens else None
        writing.text = self.template.decode(writing.ids)
        if not writing.ended:  # The last token may be half a character.
            writing.text = writing.text.rstrip("\N{REPLACEMENT CHARACTER}")

    def _choose(self, batch: Sequence[tuple[Writing, _Pending]]) -> dict[Writing, _Pending]:
        """A pass's spare rows repeat its first, and so write what that one does and need no more experts."""
        device = self._model.device
        size = min(size for size in self._packs if size >= len(batch))
        rows = [*batch, *[batch[0]] * (size - len(batch))]
        caches = [writing.cache for writing, _ in rows if writing.cache is not None]
        places = Places.of(caches, [writing.cached for writing, _ in rows])
        tokens = torch.stack([last.on_device for _, last in rows])
        for row, (writing, _) in enumerate(rows):
            if writing.imposed is not None:
                tokens[row].fill_(writing.imposed)
        settings = upload(
            torch.tensor([[*writing.settings(1), last.position] for writing, last in rows]), device
        )
        if self._graphs:
            chosen = self._graphs[size](places.table, tokens, settings).clone()
        else:
            chosen = self._forward(places, tokens, settings)
        on_host = download(chosen)
        arrival = Moment(device)
        return {
            writing: _Pending(last.position + 1, chosen[row], on_host[row], arrival)
            for row, (writing, last) in enumerate(batch)
        }

    def _forward(self, places: Places, tokens: Tensor, settings: Tensor) -> Tensor:
        """A row of `settings` ends with its token's position."""
        model = self._model
        pack = self._packs[len(tokens)]
        pack.rotation.copy_(model.rotation(settings[:, -1:]))
        states = model.decoder(model.words[tokens], NextTokens(self._kernels, pack, model.ones, places))
        return sample(model.logits(states, self._kernels), settings[:, :-1])

    def _record_graphs(self) -> None:
        device = self._model.device
        cache = self._new_cache(1)
        pool = torch.cuda.graph_pool_handle()
        for size in self._packs:
            places = Places.of([cache] * size, [0] * size)
            tokens = torch.zeros(size, dtype=torch.long, device=device)
            settings = torch.ones(size, len(Sampling._fields) + 2, device=device)
            forward = partial(self._forward, places, tokens, settings)
            self._graphs[size] = Graph(forward, (places.table, tokens, settings), pool)

    def _pack(self, rows: int) -> Pack:
        rotation = torch.zeros(rows, self._model.config.head_dim, device=self._model.device)
        return lay_out([Lane(rotation)], rows, self._kernels.dtype, self._kernels.address)

    def _new_cache(self, positions: int) -> Tensor:
        return self._model.words.new_empty(positions, *self._model.config.cache_row)
