"""Reads a job's conversation into keys and values, and keeps the parts that other jobs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.diffusion.task import Recipe, Reference
from inkmill.pipeline.families.hunyuan_image.ends import Ends
from inkmill.pipeline.families.hunyuan_image.request import HunyuanImageInput
from inkmill.pipeline.families.hunyuan_image.template import Template
from inkmill.pipeline.networks.language.model import LanguageModel, Prefix, VisionFeatures

Seen = tuple[Tensor, VisionFeatures]  # A reference's latents, and its vision rows.


@dataclass(frozen=True)
class _Picture:
    opening: Prefix
    rows: Prefix

    @property
    def nbytes(self) -> int:
        return self.opening.nbytes + self.rows.nbytes


@dataclass(frozen=True)
class Reader:
    model: LanguageModel
    ends: Ends
    template: Template
    cache: Cache
    see: Callable[[str, Reference], Seen]

    def system(self, request: HunyuanImageInput, owner: str) -> Prefix:
        """The model's own prompts serve every owner."""
        ids = self.template.system(request)
        key = ("system", ids, owner if request.system_prompt else None)
        return self.cache.get(key, lambda: self.model.read([ids])[1])

    def shared(self, recipe: Recipe) -> tuple[list[Prefix], list[int]]:
        """What both branches have before the prompt: the parts that are read, and the tokens after them."""
        request = recipe.request
        assert isinstance(request, HunyuanImageInput)
        parts = [self.system(request, recipe.owner)]
        ids = self.template.lead(request)
        key: tuple[object, ...] = (recipe.owner, self.template.system(request), tuple(ids))
        for reference in recipe.references:
            key += (reference.digest,)
            picture = self.cache.get(key, partial(self._picture, recipe.owner, reference, ids, parts))
            parts += [picture.opening, picture.rows]
            ids = self.template.marks("<eoi>")
        return parts, ids

    def _picture(self, owner: str, reference: Reference, ids: list[int], parts: Sequence[Prefix]) -> _Picture:
        """Its latents, a separator and its vision rows all see each other."""
        model = self.model
        template = self.template
        latents, features = self.see(owner, reference)
        times = self.ends.times(latents.new_zeros(1))
        tokens = model.embed([*ids, *template.picture_opening, template.ratio(reference.size)])
        opening_rows = torch.cat([tokens, times.rows[0]])
        start = parts[-1].end_position
        _, opening = model.read_rows(opening_rows, text_positions(start, len(opening_rows)), parts)

        grid = reference.size.grid
        separator = model.embed(template.marks("<joint_img_sep>"))
        rows = torch.cat([self.ends.rows(latents, grid, times.entering[0]), separator, features.embeddings])
        positions = text_positions(opening.end_position, len(rows))
        for offset, shape in ((0, grid), (len(latents) + 1, features.grid)):
            placed = picture_positions(opening.end_position + offset, shape)
            positions[:, offset : offset + placed.shape[1]] = placed
        _, read = model.read_rows(rows, positions, [*parts, opening], causal=False)
        return _Picture(opening, Prefix(read.segment, opening.end_position + len(rows)))


def text_positions(start: int, count: int) -> Tensor:
    return torch.arange(start, start + count).repeat(3, 1)


def picture_positions(start: int, grid: tuple[int, int]) -> Tensor:
    """[3, tokens]. A picture stands in the middle of the positions that as many tokens of text would take."""
    height, width = grid
    rows, columns = (torch.arange(side) + start + (height * width - side) // 2 for side in grid)
    return torch.stack(torch.meshgrid(torch.tensor([start]), rows, columns, indexing="ij")).flatten(1)
