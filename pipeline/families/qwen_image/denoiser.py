"""Readies a job for the two-stream transformer.

Its attention is joint, so no keys or values outlast a step. What is exact, and so is kept across an owner's
jobs, is a reference's latents and vision features, and a prompt's embeddings.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.diffusion.denoiser import Denoiser, Move, Pass
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.diffusion.task import Recipe
from inkmill.pipeline.families.qwen_image.config import STREAMS, VIEW_RESOLUTION, TransformerConfig
from inkmill.pipeline.families.qwen_image.modulation import Table
from inkmill.pipeline.families.qwen_image.transformer import Branch, Context, Transformer
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import Lane, padded_rows
from inkmill.pipeline.networks.language.model import Piece
from inkmill.pipeline.networks.language.tokenizer import TokenChunks
from inkmill.pipeline.networks.vae.config import WanVaeConfig
from inkmill.pipeline.networks.vae.wan import WanVae
from inkmill.pipeline.networks.vision.config import ImageProcessor, Qwen25Config
from inkmill.pipeline.networks.vision.encoder import Encoder
from inkmill.pipeline.pictures.sizes import Size, fit
from inkmill.pipeline.pictures.write import on_white

_TEXT = STREAMS.index("txt")
_ENCODER_GRAPH_ROWS = 384  # the template, one reference and most instructions


class QwenImageDenoiser(Denoiser[Branch]):
    """Encodes a job's prompt and references, and runs them through each pass beside its picture."""

    def __init__(
        self,
        parts: Parts,
        transformer: TransformerConfig,
        vae: WanVaeConfig,
        encoder: Qwen25Config,
        processor: ImageProcessor,
        dropped_tokens: int,
    ) -> None:
        self._processor = processor
        self._slot_pixels = encoder.vision_config.slot_pixels
        self._dropped_tokens = dropped_tokens
        self.transformer = Transformer(transformer, parts)
        self.encoder = Encoder(
            encoder, processor, parts.text_encoder(encoder.text_config), parts.options.offload
        )
        autoencoder = WanVae(vae, parts.weights("vae"), self.transformer.kernels, parts.device)
        super().__init__(parts, self.transformer.loader, autoencoder, transformer.width)
        self.encoder.record_graphs(_ENCODER_GRAPH_ROWS)

    def look(self, picture: Image.Image, size: Size) -> tuple[Tensor, Tensor]:
        """The encoder's copy is scaled twice, as it was in training: to its area, and then to whole slots."""
        flattened = on_white(picture)
        small_size = fit(Size(*picture.size), VIEW_RESOLUTION)
        pixels, small = (
            torch.from_numpy(np.array(flattened.resize(each, Image.Resampling.LANCZOS)))
            for each in (size, small_size)
        )
        width, height = self._processor.fit(small_size, self._slot_pixels)
        view = functional.interpolate(
            small.permute(2, 0, 1)[None], (height, width), mode="bicubic", antialias=True
        )
        return pixels, view[0].permute(1, 2, 0).contiguous()

    def condition(self, recipe: Recipe, adapter: Adapter | None) -> list[Branch]:
        model = self.transformer
        *tables, at_rest = model.modulations.tables(functional.pad(recipe.timesteps, (0, 1)), adapter)
        target = Lane(model.positions.image(0, recipe.size.grid), adapter=adapter)
        pictures = [self._references(recipe, adapter, at_rest)] if recipe.references else []
        # The text stands beyond the largest picture, whose rows and columns are centred on 0.
        sizes = [recipe.size, *(reference.size for reference in recipe.references)]
        position = max(side // 2 for size in sizes for side in size.grid)
        branches = []
        for chunks in recipe.prompts:
            key = (recipe.owner, *(reference.digest for reference in recipe.references), *chunks)
            states = self.cache.get(key, partial(self._read, recipe, chunks))
            lane = Lane(model.positions.text(position, len(states)), adapter=adapter, stream=_TEXT)
            branches.append(
                Branch(target, [*pictures, Context(lane, model.embed_text(states, adapter))], tables)
            )
        return branches

    def advance(self, moves: Sequence[Move[Branch]]) -> Pass:
        return self.transformer.advance(moves)

    def read_out(self, branch: Branch, hidden: Tensor, step: int) -> Tensor:
        return self.transformer.read_out(branch, hidden, step)

    def guide(self, wanted: Tensor, unwanted: Tensor, scale: float) -> Tensor:
        """Each token's guided velocity is scaled back to the length of the prompt's own."""
        guided = super().guide(wanted, unwanted, scale)
        rescaled: Tensor = guided * (wanted.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True))
        return rescaled

    def expect(self, timesteps: Tensor) -> None:
        self.transformer.modulations.tables(functional.pad(timesteps, (0, 1)), None)

    def forget(self) -> None:
        self.transformer.forget()

    def rows(self, recipe: Recipe) -> int:
        references = sum(reference.size.tokens for reference in recipe.references)
        pictures = padded_rows(recipe.size.tokens) + padded_rows(references)
        return sum(pictures + padded_rows(self._text_rows(recipe, chunks)) for chunks in recipe.prompts)

    def held_bytes(self, recipe: Recipe) -> int:
        """Every row has an embedding and a rotation, and those of the text have the encoder's states too."""
        model = self.transformer.config
        row_bytes = (
            model.width + model.joint_attention_dim
        ) * self.dtype.itemsize + 8 * model.attention_head_dim
        return recipe.rows * row_bytes + len(recipe.sigmas) * self.transformer.modulations.table_bytes

    def condition_bytes(self, recipe: Recipe) -> int:
        """New modulation tables are copied once, so they briefly take twice their room."""
        return len(recipe.sigmas) * self.transformer.modulations.table_bytes

    def pass_bytes(self, rows: int) -> int:
        return rows * 18 * self.width * self.dtype.itemsize

    def _references(self, recipe: Recipe, adapter: Adapter | None, at_rest: Table) -> Context:
        """One lane for all the references. Each has its own position on the first rotary axis."""
        model = self.transformer
        numbered = enumerate(recipe.references, start=1)
        rotation = torch.cat([model.positions.image(number, each.size.grid) for number, each in numbered])
        latents = torch.cat([self.latents(recipe.owner, reference) for reference in recipe.references])
        table = at_rest if model.config.zero_cond_t else None
        return Context(Lane(rotation, adapter=adapter), model.embed_image(latents, adapter), table)

    def _read(self, recipe: Recipe, chunks: TokenChunks) -> Tensor:
        pieces: list[Piece] = []
        for ids, reference in zip(chunks[:-1], recipe.references, strict=True):
            pieces += [ids, self.features(recipe.owner, reference, self.encoder.tower.see)]
        states, _ = self.encoder.read([*pieces, chunks[-1]])
        return self.encoder.final_norm(states[self._dropped_tokens :])

    def _text_rows(self, recipe: Recipe, chunks: TokenChunks) -> int:
        slot_area = self._slot_pixels**2
        slots = sum(reference.view[..., 0].numel() // slot_area for reference in recipe.references)
        return sum(map(len, chunks)) + slots - self._dropped_tokens
