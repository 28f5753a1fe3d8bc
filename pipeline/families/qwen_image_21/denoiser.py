"""Computes the prefix that a job's steps attend to, reusing what its owner's earlier jobs computed.

The references come before the instruction, so each one's keys and values depend only on the references before
it. A miss runs exactly the passes whose results a hit would have kept, so both give the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.diffusion.denoiser import Denoiser, Move, Pass
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.diffusion.task import Recipe, Reference
from inkmill.pipeline.families.qwen_image_21.config import TransformerConfig
from inkmill.pipeline.families.qwen_image_21.prompts import SYSTEM_PROMPT
from inkmill.pipeline.families.qwen_image_21.transformer import Transformer
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import Lane, Segment, joined
from inkmill.pipeline.networks.language.model import Piece, Prefix, VisionFeatures
from inkmill.pipeline.networks.language.template import Template
from inkmill.pipeline.networks.language.writer import Writer
from inkmill.pipeline.networks.vae.config import RgbaVaeConfig
from inkmill.pipeline.networks.vae.rgba import RgbaVae
from inkmill.pipeline.networks.vision.config import ImageProcessor, Qwen3Config
from inkmill.pipeline.networks.vision.encoder import Encoder
from inkmill.pipeline.pictures.sizes import Size

_FP8_SHARE = {"none": 1, "values": 0.78, "both": 0.55}  # with the scales, and one layer expanded


class Branch(NamedTuple):
    lane: Lane
    modulation: Tensor  # [steps, 5, width]


@dataclass(frozen=True)
class _Link:
    """A stretch of text, and the reference that follows it, if one does."""

    text: Segment  # with all the text before it, which saves attention a ragged tile for each
    image: Segment | None
    encoded: Prefix | None  # the encoder's own keys and values
    end_position: int

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.text, self.image, self.encoded) if part)


class QwenImage21Denoiser(Denoiser[Branch]):
    """Turns a job's prompt and references into cached keys and values, and runs its passes against them."""

    def __init__(
        self,
        parts: Parts,
        transformer: TransformerConfig,
        vae: RgbaVaeConfig,
        encoder: Qwen3Config,
        processor: ImageProcessor,
        template: Template,
        writes: bool,
    ) -> None:
        self._options = parts.options
        self.transformer = Transformer(transformer, parts)
        loader = parts.text_encoder(encoder.text_config)
        self.encoder = Encoder(encoder, processor, loader, parts.options.offload, writes)
        autoencoder = RgbaVae(vae, parts.weights("vae"), self.transformer.kernels, parts.device)
        super().__init__(parts, self.transformer.loader, autoencoder, transformer.width)
        if writes:
            self.writer = Writer(self.encoder, template)
        self._system = template.turn("system", SYSTEM_PROMPT)
        self.encoder.record_graphs()
        if parts.records_graphs:
            self.transformer.record_graphs()

    def begin_writing(self, recipe: Recipe) -> None:
        assert self.writer
        assert recipe.writing
        pictures = recipe.references[: len(recipe.request.images)]
        self.writer.begin(recipe.writing, [self._seen(recipe.owner, each) for each in pictures])

    def condition(self, recipe: Recipe, adapter: Adapter | None) -> list[Branch]:
        modulation = self.transformer.modulation(upload(recipe.timesteps, self.device), adapter)
        key: tuple[object, ...] = (recipe.owner, adapter.digest if adapter else None)
        chain: list[_Link] = []
        link = partial(self._link, recipe.owner, adapter, chain)
        for ids, reference in zip(recipe.prompts[0][:-1], recipe.references, strict=True):
            key += (reference.digest,)
            chain.append(self.cache.get(key, partial(link, ids, reference)))
        branches = []
        for *_, instruction in recipe.prompts:
            last = self.cache.get((*key, instruction), partial(link, instruction, None))
            rotation = self.transformer.positions.image(last.end_position, recipe.size.grid)
            branches.append(Branch(Lane(rotation, (last.text, *_images(chain)), adapter=adapter), modulation))
        return branches

    def advance(self, moves: Sequence[Move[Branch]]) -> Pass:
        return self.transformer.advance(
            [move.branch.lane for move in moves],
            [move.latents for move in moves],
            [move.branch.modulation[move.step] for move in moves],
        )

    def read_out(self, branch: Branch, hidden: Tensor, step: int) -> Tensor:
        return self.transformer.read_out(hidden, branch.modulation[step], branch.lane)

    def forget(self) -> None:
        self.transformer.forget()

    def held_bytes(self, recipe: Recipe) -> int:
        model = self.transformer.config
        branches = len(recipe.prompts)
        # Each link keeps all the text before it, and joining two takes a copy for a moment.
        lead = sum(len(ids) for chunks in recipe.prompts[:1] for ids in chunks[:-1])
        instructions = sum(len(chunks[-1]) for chunks in recipe.prompts)
        written = recipe.writing.max_tokens if recipe.writing else 0
        text = lead * (len(recipe.references) + branches) + 2 * (instructions + written)
        rotations = 2 * 4 * branches * recipe.size.tokens * model.attention_head_dim
        modulation = 4 * 5 * model.width * len(recipe.sigmas)
        references = sum(self._reference_bytes(reference.size) for reference in recipe.references)
        return self._prefix_bytes(text) + references + self._writing_bytes(recipe) + rotations + modulation

    def condition_bytes(self, recipe: Recipe) -> int:
        """A reference's keys and values are whole for a moment, before they are compressed."""
        compresses = self._options.prefix_fp8 != "none"
        passes = [self.pass_bytes(len(chunks[-1])) for chunks in recipe.prompts]
        for reference in recipe.references:
            tokens = reference.size.tokens
            passes.append(self.pass_bytes(tokens) + compresses * self._prefix_bytes(tokens))
        return max(passes, default=0)

    def _link(
        self,
        owner: str,
        adapter: Adapter | None,
        chain: Sequence[_Link],
        ids: Sequence[int],
        reference: Reference | None,
    ) -> _Link:
        model = self.transformer
        tokens = ids if chain else [*self._system, *ids]
        pieces: list[Piece] = [tokens, self._seen(owner, reference)] if reference else [tokens]
        states, encoded = self.encoder.read(pieces, [link.encoded for link in chain if link.encoded])
        embeddings = model.embed_text(states[len(tokens) - len(ids) : len(tokens)], adapter)
        position = chain[-1].end_position if chain else 0
        before = [link.text for link in chain[-1:]]
        lane = Lane(model.positions.text(position, len(ids)), (*before, *_images(chain)), True, adapter)
        text = joined([*before, model.prefill(embeddings, lane)])
        position += len(ids)
        if not reference:
            return _Link(text, None, None, position)
        grid = reference.size.grid
        lane = Lane(model.positions.image(position, grid), (text, *_images(chain)), False, adapter)
        image = model.prefill(model.embed_image(self.latents(owner, reference), adapter), lane)
        return _Link(text, self._compressed(image), encoded, position + max(grid))

    def _seen(self, owner: str, reference: Reference) -> VisionFeatures:
        return self.features(owner, reference, self.encoder.tower.see)

    def _compressed(self, image: Segment) -> Segment:
        compress = self.transformer.blocks.compress
        mode = self._options.prefix_fp8
        keys = compress(image.keys) if mode == "both" else image.keys
        return Segment(keys, image.values if mode == "none" else compress(image.values))

    def _prefix_bytes(self, tokens: int) -> int:
        """Each of several GPUs holds its share of the heads."""
        model = self.transformer.config
        return 2 * model.num_layers * tokens * model.width * self.dtype.itemsize // self._options.gpus

    def _reference_bytes(self, size: Size) -> int:
        prefix = _FP8_SHARE[self._options.prefix_fp8] * self._prefix_bytes(size.tokens)
        features = 4 * self.encoder.config.hidden_size * self.dtype.itemsize
        return int(prefix) + _slots(size) * (self._encoder_token_bytes + features)

    def _writing_bytes(self, recipe: Recipe) -> int:
        """The prompt's keys and values exist twice, until they are in the text's own cache."""
        writing = recipe.writing
        if not writing:
            return 0
        slots = sum(_slots(reference.size) for reference in recipe.references)
        prompt = slots + sum(map(len, writing.prompt))
        return (2 * prompt + writing.max_tokens) * self._encoder_token_bytes

    @property
    def _encoder_token_bytes(self) -> int:
        language = self.encoder.config
        return 2 * language.num_hidden_layers * language.key_width * self.dtype.itemsize


def _images(chain: Sequence[_Link]) -> list[Segment]:
    return [link.image for link in chain if link.image]


def _slots(size: Size) -> int:
    """Each of the encoder's vision slots stands for 2x2 of the transformer's tokens."""
    return size.tokens // 4
