"""HunyuanImage on the device. One decoder writes, and then draws on the keys and values that it left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.diffusion.denoiser import Denoiser, Move, Pass, noise
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.diffusion.task import Recipe, Reference
from inkmill.pipeline.families.hunyuan_image.config import GenerationConfig, ModelConfig
from inkmill.pipeline.families.hunyuan_image.conversation import (
    Reader,
    Seen,
    picture_positions,
    text_positions,
)
from inkmill.pipeline.families.hunyuan_image.ends import Ends, Times, Vision
from inkmill.pipeline.families.hunyuan_image.loading import load_decoder
from inkmill.pipeline.families.hunyuan_image.request import HunyuanImageInput
from inkmill.pipeline.families.hunyuan_image.template import Template
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import Lane, joined, padded_rows
from inkmill.pipeline.networks.language.model import Prefix
from inkmill.pipeline.networks.language.passes import Attending
from inkmill.pipeline.networks.language.sampling import Sampling
from inkmill.pipeline.networks.language.writer import Writer, Writing
from inkmill.pipeline.networks.vae.video import VideoVae
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.pictures.write import on_white


class Branch(NamedTuple):
    picture: Lane
    time: Lane  # The picture sees these rows, and they do not see it.
    grid: tuple[int, int]
    times: Times


class _Start(NamedTuple):
    """What a job keeps until it draws."""

    shared: list[Prefix]  # the system prompt and the references
    lead: list[int]  # the tokens between those and the prompt
    question: Prefix | None = None  # from there to the reasoning, if the job writes


@dataclass(frozen=True)
class _Said:
    """The conversation so far: the parts that other jobs share, this job's own, and tokens not yet read."""

    shared: list[Prefix]
    own: list[Prefix]
    unread: list[int]


class HunyuanDenoiser(Denoiser[Branch]):
    def __init__(
        self, config: ModelConfig, generation: GenerationConfig, template: Template, parts: Parts
    ) -> None:
        self._config = config
        self._generation = generation
        self._template = template
        self.model, loader, self.experts = load_decoder(config, parts)
        kernels = loader.kernels
        self._ends = Ends(config, parts.weights("ends"), kernels)
        self._vision = Vision(config, parts.weights("vision"))
        super().__init__(
            parts, loader, VideoVae(config.vae, parts.weights("vae"), kernels), config.hidden_size
        )
        self._reader = Reader(self.model, self._ends, template, self.cache, self._see)
        if not parts.options.no_writing:
            self.writer = Writer(self.model, template, parts.records_graphs)

    def begin_writing(self, recipe: Recipe) -> None:
        request = _request(recipe)
        writing = recipe.writing
        assert self.writer
        assert writing
        template = self._template
        if request.output == "image":
            self._open_reasoning(request, writing)
        writing.sampling = self._sampling(request)
        writing.seed = request.seed or 0
        shared, lead = self._reader.shared(recipe)
        states, own = self.model.read([[*lead, *template.question(writing.prompt[-1]), *writing.ids]], shared)
        self.writer.start(writing, [*shared, own], states)
        recipe.context = _Start(shared, lead, own)

    def choose_size(self, recipe: Recipe) -> Size:
        """The likeliest of the ratios' tokens."""
        said = self._until_the_ratio(recipe)
        states, _ = self.model.read([said.unread], [*said.shared, *said.own])
        ratios = upload(torch.tensor(self._template.ratios), self.device)
        index = int(self.model.logits(states[-1:])[0, ratios].argmax())
        return self._config.sizes[index]

    def condition(self, recipe: Recipe, adapter: Adapter | None) -> list[Branch]:
        template = self._template
        guided = self._until_the_ratio(recipe)
        branches = [guided]
        if len(recipe.prompts) > 1:
            prompt = template.question(template.unguided(recipe.prompts[0][0]))
            reasoning = template.unguided(self._reasoning(recipe.writing))
            branches.append(
                _Said(guided.shared, [], [*recipe.context.lead, *prompt, *reasoning, *self._answer_opening])
            )
        times = self._ends.times(upload(recipe.timesteps, self.device), _request(recipe).guidance_scale)
        made = [self._branch(said, recipe.size, times) for said in branches]
        recipe.context = None
        if recipe.writing:
            recipe.writing.cache = None
        return made

    def advance(self, moves: Sequence[Move[Branch]]) -> Pass:
        model = self.model
        pictures = [replace(move.branch.picture, group=index) for index, move in enumerate(moves)]
        times = [replace(move.branch.time, group=index) for index, move in enumerate(moves)]
        pack = model.kernels.pack([*pictures, *times])
        x = model.words.new_zeros(pack.rows, self.width)
        entered: dict[int, Tensor] = {}  # Both branches of a picture enter alike.
        for index, (branch, latents, step) in enumerate(moves):
            if id(latents) not in entered:
                entered[id(latents)] = self._ends.rows(latents, branch.grid, branch.times.entering[step])
            x[pack.spans[index]] = entered[id(latents)]
            x[pack.spans[len(moves) + index]] = branch.times.rows[step]
        x = model.decoder(x, Attending(model.kernels, pack, model.ones))
        return Pass([x[span] for span in pack.spans[: len(moves)]])

    def read_out(self, branch: Branch, hidden: Tensor, step: int) -> Tensor:
        return self._ends.velocity(hidden, branch.grid, branch.times.leaving[step])

    def noise(self, seed: int, size: Size) -> Tensor:
        """The makers draw it in bf16, whatever the model's precision."""
        return noise(seed, self.vae.token_channels, size, torch.bfloat16)

    def look(self, picture: Image.Image, size: Size) -> tuple[Tensor, Tensor]:
        flattened = on_white(picture)
        fitted = flattened.resize(size, Image.Resampling.LANCZOS)
        whole = torch.from_numpy(np.array(flattened))
        return torch.from_numpy(np.array(fitted)), self._vision.tower.resized(whole)

    def expect(self, timesteps: Tensor) -> None:
        self._reader.system(HunyuanImageInput.model_construct(prompt="", bot_task=self._generation.task), "")

    def held_bytes(self, recipe: Recipe) -> int:
        """A text has its own copy of all that came before it, until drawing begins."""
        request = _request(recipe)
        config = self._config
        pictures = sum(each.size.tokens + config.vit_processor.max_num_patches for each in recipe.references)
        shared = len(self._template.system(request)) + len(self._template.lead(request)) + pictures
        own = len(request.prompt.encode()) + request.writes * request.max_tokens
        tokens = (1 + request.writes) * shared + 3 * own
        return tokens * math.prod(config.cache_row) * self.dtype.itemsize

    def condition_bytes(self, recipe: Recipe) -> int:
        vision_rows = self._config.vit_processor.max_num_patches
        rows = [padded_rows(each.size.tokens + vision_rows) for each in recipe.references]
        return self.pass_bytes(max([*rows, len(recipe.request.prompt.encode())]))

    def pass_bytes(self, rows: int) -> int:
        config = self._config
        choices = max(config.moe_topk) + max(config.num_shared_expert)
        values = choices * (self.width + max(config.moe_intermediate_size)) + 6 * self.width
        return rows * values * self.dtype.itemsize

    def _see(self, owner: str, reference: Reference) -> Seen:
        return self.latents(owner, reference), self.features(owner, reference, self._vision)

    def _sampling(self, request: HunyuanImageInput) -> Sampling:
        return Sampling(*request.sampling(self._generation))

    def _open_reasoning(self, request: HunyuanImageInput, writing: Writing) -> None:
        think, thought, recaption, recaptioned, end = self._template.marks(
            "<think>", "</think>", "<recaption>", "</recaption>", "<|endoftext|>"
        )
        writing.ids = [recaption if request.bot_task == "recaption" else think]
        writing.max_tokens = request.max_tokens + 1
        writing.stops = {recaptioned, end, thought} if request.bot_task == "think" else {recaptioned, end}
        if request.bot_task == "think_recaption":
            writing.forced = {thought: recaption}

    def _reasoning(self, writing: Writing | None) -> list[int]:
        """All that the model wrote, with its last section closed."""
        if not writing:
            return []
        think, thought, recaption, recaptioned = self._template.marks(
            "<think>", "</think>", "<recaption>", "</recaption>"
        )
        last_mark = next(token for token in reversed(writing.ids) if token in self._template.sections)
        closing = {think: [thought], recaption: [recaptioned]}.get(last_mark, [])
        return [*writing.ids, *closing]

    def _until_the_ratio(self, recipe: Recipe) -> _Said:
        recipe.context = recipe.context or _Start(*self._reader.shared(recipe))
        shared, lead, question = recipe.context
        writing = recipe.writing
        if not writing or not self.writer:
            prompt = self._template.question(recipe.prompts[0][0])
            return _Said(shared, [], [*lead, *prompt, *self._answer_opening])
        reasoning = self._reasoning(writing)
        writing.text = self._template.decode(reasoning)
        written = self.writer.written(writing, question)
        own = [question, written] if written.segment.tokens else [question]
        return _Said(shared, own, [*reasoning[1 + written.segment.tokens :], *self._answer_opening])

    @property
    def _answer_opening(self) -> list[int]:
        return [*self._template.marks("<answer>"), *self._template.picture_opening]

    def _branch(self, said: _Said, size: Size, times: Times) -> Branch:
        model = self.model
        _, last = model.read([[*said.unread, self._template.ratio(size)]], [*said.shared, *said.own])
        # Joining the job's own text saves attention a ragged tile for each part.
        prefix = (
            *(part.segment for part in said.shared),
            joined([part.segment for part in (*said.own, last)]),
        )
        count = self._config.time_rows
        time = model.rotation_at(text_positions(last.end_position, count))
        picture = model.rotation_at(picture_positions(last.end_position + count, size.grid))
        return Branch(Lane(picture, prefix), Lane(time, prefix, causal=True), size.grid, times)


def _request(recipe: Recipe) -> HunyuanImageInput:
    assert isinstance(recipe.request, HunyuanImageInput)
    return recipe.request
