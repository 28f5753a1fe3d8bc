"""Computes the prefix that a job's steps attend to, reusing what its owner's earlier jobs computed.

The references come before the instruction, so each one's keys and values depend only on the references before
it. A miss runs exactly the passes whose results a hit would have kept, so both give the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from inkmill.pipeline.cache import Cache
from inkmill.pipeline.families.qwen_image_21.transformer import Transformer
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import Lane, Segment, joined
from inkmill.pipeline.networks.qwen_vl.encoder import Encoder, Reading
from inkmill.pipeline.networks.qwen_vl.vision import VisionFeatures
from inkmill.pipeline.networks.vae.autoencoder import Vae
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.timeline import upload


@dataclass(frozen=True)
class Reference:
    """A picture at the size that the model sees it."""

    size: Size
    digest: bytes
    pixels: Tensor  # RGBA, for the VAE
    patches: Tensor  # flattened over white, for the vision tower


@dataclass(frozen=True)
class _Link:
    """A stretch of text, and the reference that follows it, if one does."""

    text: Segment  # with all the text before it, which saves attention a ragged tile for each
    image: Segment | None
    reading: Reading | None
    end_position: int

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.text, self.image, self.reading) if part)


class Prefixes:
    def __init__(
        self,
        encoder: Encoder,
        vae: Vae,
        transformer: Transformer,
        cache: Cache,
        system: Sequence[int],
        fp8: str,
    ) -> None:
        self._encoder, self._vae, self._transformer = encoder, vae, transformer
        self._cache, self._system, self._fp8 = cache, system, fp8

    def lanes(
        self,
        owner: str,
        adapter: Adapter | None,
        references: Sequence[Reference],
        leads: Sequence[tuple[int, ...]],
        instructions: Sequence[tuple[int, ...]],
        size: Size,
    ) -> list[Lane]:
        """A target's lane for each instruction. `leads` are the tokens before each reference."""
        key: tuple[object, ...] = (owner, adapter.digest if adapter else None)
        chain: list[_Link] = []
        link = partial(self._link, owner, adapter, chain)
        for ids, reference in zip(leads, references, strict=True):
            key += (reference.digest,)
            chain.append(self._cache.get(key, partial(link, ids, reference)))
        lanes = []
        for ids in instructions:
            last = self._cache.get((*key, ids), partial(link, ids, None))
            rotation = self._transformer.image_rotation(last.end_position, size)
            lanes.append(Lane(rotation, (last.text, *_images(chain)), adapter=adapter))
        return lanes

    def sight(self, owner: str, reference: Reference) -> VisionFeatures:
        """Like the latents, it depends on one picture alone."""
        return self._cache.get(
            (reference.digest, owner, "sight"),
            lambda: self._encoder.see(upload(reference.patches, self._transformer.device), reference.size),
        )

    def _latents(self, owner: str, reference: Reference) -> Tensor:
        return self._cache.get(
            (reference.digest, owner, "latents"),
            lambda: self._vae.encode(upload(reference.pixels, self._transformer.device)),
        )

    def _link(
        self,
        owner: str,
        adapter: Adapter | None,
        chain: Sequence[_Link],
        ids: Sequence[int],
        reference: Reference | None,
    ) -> _Link:
        model = self._transformer
        sight = self.sight(owner, reference) if reference else None
        readings = [link.reading for link in chain if link.reading]
        states, reading = self._encoder.read(ids if chain else [*self._system, *ids], sight, readings)
        position, before = (chain[-1].end_position, [chain[-1].text]) if chain else (0, [])
        lane = Lane(model.text_rotation(position, len(ids)), (*before, *_images(chain)), True, adapter)
        text = joined([*before, model.prefill(model.embed_text(states[-len(ids) :], adapter), lane)])
        position += len(ids)
        if not reference:
            return _Link(text, None, None, position)
        lane = Lane(model.image_rotation(position, reference.size), (text, *_images(chain)), False, adapter)
        image = model.prefill(model.embed_image(self._latents(owner, reference), adapter), lane)
        return _Link(text, self._compressed(image), reading, position + reference.size.positions)

    def _compressed(self, image: Segment) -> Segment:
        compress = self._transformer.compress
        keys = compress(image.keys) if self._fp8 == "both" else image.keys
        return Segment(keys, image.values if self._fp8 == "none" else compress(image.values))


def _images(chain: Sequence[_Link]) -> list[Segment]:
    return [link.image for link in chain if link.image]
