"""Writes many jobs' texts at once, one token at a time, between other jobs' steps."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment, download, upload
from inkmill.pipeline.kernels.decode.plain import Attention, DecodeKernels, Places
from inkmill.pipeline.kernels.graphs import Graph
from inkmill.pipeline.kernels.pack import Lane, lay_out
from inkmill.pipeline.networks.language.model import LanguageModel, Prefix, VisionFeatures
from inkmill.pipeline.networks.language.passes import NextTokens
from inkmill.pipeline.networks.language.sampling import Sampling, sample
from inkmill.pipeline.networks.language.template import Template
from inkmill.pipeline.networks.language.tokenizer import TokenChunks

_BATCH = 16  # Every pass has this many rows, so a text's bits never depend on the others.
_ENDLESS = 2**30


class _Pending(NamedTuple):
    """The token that the device is choosing, and all that came before it."""

    cache: Tensor  # [positions, layers, 2, key_heads, head_dim], with room for the whole text
    length: int  # of what is in the cache
    position: int  # the token's rotary position, which is less than that after a picture
    token: Tensor  # on the host, once `arrival` has passed
    arrival: Moment


@dataclass(eq=False)
class Writing:
    """One job's text, as far as it has been written."""

    prompt: TokenChunks
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    prompt_tokens: int = 0
    ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    pending: _Pending | None = None

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None

    def settings(self, index: int) -> list[float]:
        """What `sample` needs for the token at this index."""
        return [*self.sampling, random.Random(f"{self.seed} {index}").random()]


class Writer:
    """Writes rewrites of prompts, and answers to them."""

    def __init__(self, model: LanguageModel, template: Template, kernels: DecodeKernels) -> None:
        self.template = template
        self._model = model
        self._kernels = kernels
        config = model.config
        unrotated = torch.zeros(config.head_dim, device=model.device)
        heads = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        self._attention = Attention(*heads, unrotated, config.rms_norm_eps, _ENDLESS, _ENDLESS)
        self._rows = _BATCH if kernels.batches else 1
        self._spare_cache = self._new_cache(1)  # A pass's spare rows write here.
        rotation = torch.zeros(self._rows, config.head_dim, device=model.device)
        self._pack = lay_out([Lane(rotation)], self._rows, model.kernels.dtype, model.kernels.address)
        self._graph = None
        if kernels.batches and not model.decoder.offloaded:
            places, tokens, settings = self._inputs([])
            inputs = (places.table, tokens, settings)
            self._graph = Graph(partial(self._forward, places, tokens, settings), inputs)

    def begin(self, writing: Writing, pictures: Sequence[VisionFeatures]) -> None:
        """Read the prompt, and have the device choose the first token."""
        model = self._model
        parts: list[Prefix] = []
        for ids, picture in zip(writing.prompt[:-1], pictures, strict=True):
            parts.append(model.read([ids, picture], parts)[1])
        states, last = model.read([writing.prompt[-1]], parts)
        segments = [part.segment for part in (*parts, last)]
        length = sum(segment.tokens for segment in segments)
        cache = self._new_cache(length + writing.max_tokens)
        rooms = cache[:length].flatten(3).split([segment.tokens for segment in segments])
        for segment, room in zip(segments, rooms, strict=True):
            room[:, :, 0] = segment.keys.data.transpose(0, 1)
            room[:, :, 1] = segment.values.data.transpose(0, 1)
        settings = upload(torch.tensor([writing.settings(0)]), model.device)
        token = download(sample(self._kernels, model.logits(states[-1:]), settings))
        writing.prompt_tokens = length
        writing.pending = _Pending(cache, length, last.end_position, token, Moment(model.device))

    def advance(self, writings: Sequence[Writing]) -> None:
        """Take each text's token from the last call, and have the device choose the next.

        No text changes until every pass is queued, so a call that fails can be made again.
        """
        tokens = {}
        for writing in writings:
            if writing.pending:
                writing.pending.arrival.wait()
                tokens[writing] = int(writing.pending.token)
        going = [(writing, token) for writing, token in tokens.items() if not self._ending(writing, token)]
        chosen: dict[Writing, _Pending] = {}
        for start in range(0, len(going), self._rows):
            chosen |= self._choose(going[start : start + self._rows])
        for writing, token in tokens.items():
            writing.pending = chosen.get(writing)
            self._append(writing, token)

    def _ending(self, writing: Writing, token: int) -> str | None:
        """Why the text ends with this token, if it does."""
        if token in self.template.stop_tokens:
            return "stop"
        if len(writing.ids) + 1 == writing.max_tokens:
            return "length"
        return None

    def _append(self, writing: Writing, token: int) -> None:
        writing.finish_reason = self._ending(writing, token)
        if writing.finish_reason != "stop":
            writing.ids.append(token)
        writing.text = self.template.decode(writing.ids)
        if not writing.ended:  # The last token may be half a character.
            writing.text = writing.text.rstrip("\N{REPLACEMENT CHARACTER}")

    def _choose(self, batch: Sequence[tuple[Writing, int]]) -> dict[Writing, _Pending]:
        places, tokens, settings = self._inputs(batch)
        if self._graph:
            chosen = self._graph(places.table, tokens, settings)
        else:
            chosen = self._forward(places, tokens, settings)
        on_host = download(chosen)
        arrival = Moment(self._model.device)
        pending = {}
        for (writing, _), token in zip(batch, on_host, strict=False):
            assert writing.pending
            cache, length, position, *_ = writing.pending
            pending[writing] = _Pending(cache, length + 1, position + 1, token, arrival)
        return pending

    def _inputs(self, batch: Sequence[tuple[Writing, int]]) -> tuple[Places, Tensor, Tensor]:
        """Each row's place in its cache, its token with that token's position, and its settings."""
        caches = [self._spare_cache] * self._rows
        lengths = [0] * self._rows
        tokens = [[0, 0]] * self._rows
        settings = [[*Sampling(), 0.0]] * self._rows
        for row, (writing, token) in enumerate(batch):
            assert writing.pending
            caches[row], lengths[row], position, *_ = writing.pending
            tokens[row] = [token, position]
            settings[row] = writing.settings(len(writing.ids) + 1)
        device = self._model.device
        places = Places.of(caches, lengths)
        return places, upload(torch.tensor(tokens), device), upload(torch.tensor(settings), device)

    def _forward(self, places: Places, tokens: Tensor, settings: Tensor) -> Tensor:
        model = self._model
        self._pack.rotation.copy_(model.rotation(tokens[:, 1:]))
        run = NextTokens(model.kernels, self._pack, model.ones, self._kernels, self._attention, places)
        states = model.decoder(model.words[tokens[:, 0]], run)
        return sample(self._kernels, model.logits(states), settings)

    def _new_cache(self, positions: int) -> Tensor:
        return self._model.words.new_empty(positions, *self._model.config.cache_row)
