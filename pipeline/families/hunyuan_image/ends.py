"""The layers around the decoder: those that turn latents, times and vision features into rows, and back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.families.hunyuan_image.config import ModelConfig
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.networks.language.model import VisionFeatures
from inkmill.pipeline.networks.vae.frames import Conv, GroupNorm, Residual
from inkmill.pipeline.networks.vision.siglip import SiglipTower, load_linear
from inkmill.pipeline.weights.stored import Weights

_TIME_CHANNELS = 256


@dataclass(frozen=True)
class Times:
    """All that depends on the time, for each step of a job."""

    rows: Tensor  # [steps, time rows, width], which stand before the picture
    entering: Tensor  # [steps, 2 * width]: the scale and shift in the block before the decoder
    leaving: Tensor  # and in the one after it


class _TimeEmbedder:
    def __init__(self, weights: Weights, at: str, width: int, dtype: torch.dtype) -> None:
        self._first = load_linear(weights, f"{at}.mlp.0", _TIME_CHANNELS, width)
        self._second = load_linear(weights, f"{at}.mlp.2", width, width)
        self._dtype = dtype

    def __call__(self, times: Tensor) -> Tensor:
        half = _TIME_CHANNELS // 2
        frequencies = torch.exp(-math.log(10_000) * torch.arange(half, device=times.device) / half)
        angles = times[:, None] * frequencies
        waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(self._dtype)
        return self._second(functional.gelu(self._first(waves)))


class Ends:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self._weights = weights
        self._kernels = kernels
        width = config.hidden_size
        narrow = config.patch_embed_hidden_dim
        latent = config.vae.latent_channels

        def embedder(name: str) -> _TimeEmbedder:
            return _TimeEmbedder(weights, name, width, kernels.dtype)

        self._time = embedder("timestep_emb")
        self._guidance = embedder("guidance_emb") if config.cfg_distilled else None
        self._next_time = embedder("timestep_r_emb") if config.use_meanflow else None
        self._entering_time = embedder("time_embed")
        self._leaving_time = embedder("time_embed_2")
        self._entering_factors = load_linear(weights, "patch_embed.model.1.emb_layers.1", width, 2 * width)
        self._leaving_factors = load_linear(weights, "final_layer.model.0.emb_layers.1", width, 2 * narrow)
        self._first = self._conv("patch_embed.model.0", latent, narrow)
        self._entering = self._residual("patch_embed.model.1", narrow, width)
        self._leaving = self._residual("final_layer.model.0", width, narrow)
        self._last_norm = self._norm("final_layer.model.1.0", narrow)
        self._last = self._conv("final_layer.model.1.2", narrow, latent)
        weights.finish()

    def times(self, timesteps: Tensor, scale: float | None = None) -> Times:
        """With a `scale`, for the picture that is drawn. A reference has only its own time, which is 0."""
        rows = [self._time(timesteps)]
        if self._guidance and scale is not None:
            rounded = float(torch.tensor(1000 * scale).bfloat16())  # It was distilled on such values.
            rows.append(self._guidance(torch.full_like(timesteps, rounded)))
        if self._next_time and scale is not None:
            rows.append(self._next_time(functional.pad(timesteps[1:], (0, 1))))
        entering = self._entering_factors(functional.silu(self._entering_time(timesteps)))
        leaving = self._leaving_factors(functional.silu(self._leaving_time(timesteps)))
        return Times(torch.stack(rows, dim=1), entering.float(), leaving.float())

    def rows(self, latents: Tensor, grid: tuple[int, int], modulation: Tensor) -> Tensor:
        dtype = self._kernels.dtype
        (x,) = self._first(latents.to(dtype).view(1, *grid, -1))
        return self._entering([x + self._first.bias.to(dtype)], modulation)[0].flatten(0, 1)

    def velocity(self, rows: Tensor, grid: tuple[int, int], modulation: Tensor) -> Tensor:
        frames = self._leaving([rows.view(*grid, -1)], modulation)
        return (self._last(self._last_norm(frames))[0] + self._last.bias).flatten(0, 1)

    def _conv(self, name: str, inputs: int, outputs: int, side: int = 3) -> Conv:
        weight = self._weights.take(f"{name}.weight", outputs, inputs, side, side)
        return Conv.of(weight[:, :, None], self._weights.take(f"{name}.bias", outputs))

    def _norm(self, name: str, width: int) -> GroupNorm:
        return GroupNorm.load(self._weights, name, width, 1e-5, self._kernels)

    def _residual(self, at: str, inputs: int, outputs: int) -> Residual:
        return Residual(
            self._norm(f"{at}.in_layers.0", inputs),
            self._conv(f"{at}.in_layers.2", inputs, outputs),
            self._norm(f"{at}.out_layers.0", outputs),
            self._conv(f"{at}.out_layers.3", outputs, outputs),
            None if inputs == outputs else self._conv(f"{at}.skip_connection", inputs, outputs, side=1),
        )


class Vision:
    """The tower, and the layers that bring its rows to the decoder's width."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.tower = SiglipTower(config.vit, config.vit_processor, weights, "vision_model")
        inputs = [config.vit.hidden_size, *[config.hidden_size] * (config.vit_aligner.depth - 1)]
        self._aligner = [
            load_linear(weights, f"vision_aligner.layers.{2 * index}", width, config.hidden_size)
            for index, width in enumerate(inputs)
        ]
        weights.finish()

    def __call__(self, pixels: Tensor) -> VisionFeatures:
        seen = self.tower.see(pixels)
        first, *later = self._aligner
        rows = first(seen.embeddings)
        for layer in later:
            rows = layer(functional.gelu(rows))
        return VisionFeatures(seen.grid, rows)
