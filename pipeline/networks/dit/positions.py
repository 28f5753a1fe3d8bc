"""How a diffusion transformer is told the time, and where each token stands."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inkmill.pipeline.networks.dit import TIME_CHANNELS

_THETA = 10_000


class Positions:
    """The sinusoids of a diffusion transformer: those of the time, and rotary ones on any axes."""

    def __init__(self, axes_dims: Sequence[int], device: torch.device, theta: float = _THETA) -> None:
        half = TIME_CHANNELS // 2
        self._device = device
        self._time_frequencies = torch.exp(-math.log(_THETA) * torch.arange(half) / half).to(device)
        self._axis_frequencies = [
            (1 / theta ** (torch.arange(0, dim, 2) / dim)).to(device) for dim in axes_dims
        ]

    def time(self, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
        """[steps, TIME_CHANNELS], for timesteps from 0 to 1000."""
        # The models were trained with this rounding: to their precision first, and again after the division.
        angles = (1000 * (timesteps.to(dtype) / 1000).float())[:, None] * self._time_frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)

    def text(self, position: int, tokens: int) -> Tensor:
        """Text advances along every axis."""
        steps = torch.arange(position, position + tokens, device=self._device)
        return self.rotation([steps] * len(self._axis_frequencies))

    def image(self, position: int, grid: tuple[int, int]) -> Tensor:
        """An image is centred on the last two axes, and stands still at `position` on any others."""
        sides = [torch.arange(side, device=self._device) - (side - side // 2) for side in grid]
        rows, columns = (axis.flatten() for axis in torch.meshgrid(*sides, indexing="ij"))
        still = [torch.full_like(rows, position)] * (len(self._axis_frequencies) - 2)
        return self.rotation([*still, rows, columns])

    def rotation(self, axes: Sequence[Tensor]) -> Tensor:
        """A lane's `rotation`, from each token's position on each axis."""
        pairs = zip(axes, self._axis_frequencies, strict=True)
        angles = torch.cat([axis[:, None] * frequencies for axis, frequencies in pairs], dim=1)
        return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)
