"""The encoder as a language model: greedy, and one token a turn, between other jobs' steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from inkmill.pipeline.networks.qwen_vl.encoder import Encoder, Reading
from inkmill.pipeline.networks.qwen_vl.template import Template
from inkmill.pipeline.networks.qwen_vl.vision import VisionFeatures
from inkmill.pipeline.timeline import Moment, download


class _Next(NamedTuple):
    """The token that the device has chosen, or is choosing, and all that came before it."""

    reading: Reading
    on_device: Tensor
    on_host: Tensor
    arrival: Moment


@dataclass
class Writing:
    """One job's text, as far as it has been written."""

    stretches: list[tuple[int, ...]]  # the tokens before each picture, and after the last
    max_tokens: int
    prompt_tokens: int = 0
    ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    next: _Next | None = None

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None


class Writer:
    """Writes a rewrite of a prompt, or an answer to it."""

    def __init__(self, encoder: Encoder, template: Template) -> None:
        self._encoder = encoder
        self.template = template

    def begin(self, writing: Writing, pictures: Sequence[VisionFeatures]) -> None:
        earlier: list[Reading] = []
        for ids, picture in zip(writing.stretches[:-1], pictures, strict=True):
            earlier = [self._encoder.read([ids, picture], earlier, absorb=True)[1]]
        writing.next = self._read(writing.stretches[-1], earlier)
        writing.prompt_tokens = writing.next.reading.segment.tokens

    def advance(self, writing: Writing) -> None:
        """Take the last turn's token, which has arrived, and have the device choose the next."""
        if (chosen := writing.next) is None:
            return
        chosen.arrival.wait()
        token = int(chosen.on_host)
        stopped = token in self.template.stop_tokens
        ends = stopped or len(writing.ids) + 1 == writing.max_tokens
        writing.next = None if ends else self._read(chosen.on_device, [chosen.reading])
        writing.ids += [] if stopped else [token]
        text = self.template.decode(writing.ids)
        writing.text = text if ends else text.rstrip("\N{REPLACEMENT CHARACTER}")  # half a character, so far
        writing.finish_reason = "stop" if stopped else "length" if ends else None

    def _read(self, ids: Sequence[int] | Tensor, earlier: Sequence[Reading]) -> _Next:
        states, reading = self._encoder.read([ids], earlier, absorb=True)
        token = self._encoder.likeliest(states)
        return _Next(reading, token, download(token), Moment(token.device))
