"""The half of a picture family that runs on the device. It is all that the engine knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from inkmill.pipeline.device.cache import Sized
from inkmill.pipeline.device.timeline import Moment, upload
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.diffusion.task import Recipe, Reference
from inkmill.pipeline.kernels.operands import Adapter
from inkmill.pipeline.kernels.pack import padded_rows
from inkmill.pipeline.networks.language.writer import Writer
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.networks.vae.autoencoder import Vae
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.pictures.write import on_white

Features = TypeVar("Features", bound=Sized)
Branch = TypeVar("Branch")  # What a family keeps of one prompt of one job, for all of that job's steps.


class Move(NamedTuple, Generic[Branch]):
    """One image under one prompt, about to take a step."""

    branch: Branch
    latents: Tensor  # [tokens, channels] in fp32
    step: int


class Pass(NamedTuple):
    """The result of running the transformer's blocks once."""

    hidden: Sequence[Tensor]  # the last block's output for each move
    nearly_done: Moment | None = None  # The engine waits for this before it chooses the next batch.


class Denoiser(ABC, Generic[Branch]):
    """A family's networks. A subclass implements `condition`, `advance` and `read_out`."""

    writer: Writer | None = None  # A family that has one implements `begin_writing` too.

    def __init__(self, parts: Parts, loader: MatrixLoader, vae: Vae, width: int) -> None:
        """`loader` has loaded the transformer, so it knows how to place an adapter on it."""
        self.cache = parts.cache
        self.device = loader.device
        self.dtype = loader.kernels.dtype
        self.loader = loader
        self.vae = vae
        self.width = width

    @abstractmethod
    def condition(self, recipe: Recipe, adapter: Adapter | None) -> list[Branch]:
        """Compute what a job's steps share, for each prompt. Whatever is exact may go in the cache."""

    @abstractmethod
    def advance(self, moves: Sequence[Move[Branch]]) -> Pass:
        """Take many images through the blocks in one pass. No image's bits may depend on the others."""

    @abstractmethod
    def read_out(self, branch: Branch, hidden: Tensor, step: int) -> Tensor:
        """The velocity, [tokens, channels] in fp32, from the last block's output or from a forecast of it."""

    def begin_writing(self, recipe: Recipe) -> None:
        """Have `writer` read the job's conversation. `condition` follows when the text has ended."""
        raise NotImplementedError

    def choose_size(self, recipe: Recipe) -> Size:
        """A family whose plans may leave the size open gives it here, just before `condition`."""
        raise NotImplementedError

    def noise(self, seed: int, size: Size) -> Tensor:
        """An image's first latents, [tokens, channels] in fp32 on the host. Any thread may call it."""
        return noise(seed, self.vae.config.z_dim, size, self.dtype, self.vae.patch)

    def guide(self, wanted: Tensor, unwanted: Tensor, scale: float) -> Tensor:
        """Push the prompt's velocity away from the negative prompt's."""
        return unwanted + scale * (wanted - unwanted)

    def look(self, picture: Image.Image, size: Size) -> tuple[Tensor, Tensor]:
        """An RGBA reference's pixels for the VAE, at `size`, and for the encoder. Any thread may call it."""
        fitted = picture.resize(size, Image.Resampling.LANCZOS)
        flattened = on_white(fitted)
        for_vae = fitted if self.vae.alpha else flattened
        return torch.from_numpy(np.array(for_vae)), torch.from_numpy(np.array(flattened))

    def rows(self, recipe: Recipe) -> int:
        """The rows that one output adds to a step, with their padding."""
        return padded_rows(recipe.size.tokens) * len(recipe.prompts)

    def held_bytes(self, recipe: Recipe) -> int:
        """The most memory that `condition` keeps for this job."""
        return 0

    def condition_bytes(self, recipe: Recipe) -> int:
        """The most memory that `condition` takes for a moment, besides what it keeps."""
        return 0

    def pass_bytes(self, rows: int) -> int:
        """The most memory that a pass over this many rows takes for a moment."""
        return rows * 22 * self.width * self.dtype.itemsize

    def expect(self, timesteps: Tensor) -> None:
        """Get ready for the default job's schedule, so that the first job is as fast as any other."""
        return

    def forget(self) -> None:
        """Let go of whatever the last pass kept, since a job has left."""
        return

    def latents(self, owner: str, reference: Reference) -> Tensor:
        """A reference's latents. They depend on that picture alone, so its owner's later jobs reuse them."""
        return self.cache.get(
            (reference.digest, owner, "latents"),
            lambda: self.vae.encode(upload(reference.pixels, self.device)),
        )

    def features(self, owner: str, reference: Reference, see: Callable[[Tensor], Features]) -> Features:
        """What a vision tower, `see`, makes of a reference. It is kept as the latents are."""
        return self.cache.get(
            (reference.digest, owner, "features"), lambda: see(upload(reference.view, self.device))
        )


def noise(seed: int, channels: int, size: Size, dtype: torch.dtype, patch: int = 1) -> Tensor:
    """[tokens, channels * patch ** 2]: what diffusers draws from a CPU generator, in this precision."""
    rows, columns = size.grid
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(channels, rows, patch, columns, patch, generator=generator, dtype=dtype)
    by_token = drawn.float().numpy().transpose(1, 3, 0, 2, 4).copy()  # numpy is the quicker at this
    return torch.from_numpy(by_token).view(size.tokens, -1)
