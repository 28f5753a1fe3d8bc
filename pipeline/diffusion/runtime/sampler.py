"""Flow matching with Euler steps, and the two ways of skipping some."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkmill.pipeline.diffusion.config import SchedulerConfig
from inkmill.pipeline.diffusion.runtime.task import Computed
from inkmill.pipeline.pictures.sizes import Size


def schedule(
    config: SchedulerConfig,
    tokens: int,
    steps: int,
    own: Sequence[float] | None = None,
    terminal_shift: bool = True,
) -> list[float]:
    """The noise level before each step, and after the last. `own` replaces the even spacing."""
    sigmas: NDArray[np.floating] = np.array(own or np.linspace(1, 1 / steps, steps), dtype=np.float32)
    if config.use_dynamic_shifting:
        slope = (config.max_shift - config.base_shift) / (
            config.max_image_seq_len - config.base_image_seq_len
        )
        mu = config.base_shift + slope * (tokens - config.base_image_seq_len)
        shift = math.exp(mu) if config.time_shift_type == "exponential" else mu
        sigmas = shift / (shift + (1 / sigmas - 1))
    else:
        sigmas = config.shift * sigmas / (1 + (config.shift - 1) * sigmas)
    # A lone step starts at 1, and has nothing to stretch.
    if terminal_shift and config.shift_terminal and len(sigmas) > 1:
        sigmas = 1 - (1 - sigmas) / ((1 - sigmas[-1]) / (1 - config.shift_terminal))
    first, last, ramp = float(sigmas[0]), float(sigmas[-1]), np.linspace(0, 1, len(sigmas))
    if config.use_karras_sigmas:
        sigmas = ((first ** (1 / 7) * (1 - ramp) + last ** (1 / 7) * ramp) ** 7).astype(np.float32)
    elif config.use_exponential_sigmas:
        sigmas = (first * (last / first) ** ramp).astype(np.float32)
    levels = [*map(float, sigmas), 0.0]
    return [1 - level for level in levels] if config.invert_sigmas else levels


def noise(seed: int, channels: int, size: Size, dtype: torch.dtype, patch: int = 1) -> Tensor:
    """[tokens, channels * patch ** 2]: what diffusers draws from a CPU generator, in this precision."""
    rows, columns = size.grid
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(channels, rows, patch, columns, patch, generator=generator, dtype=dtype)
    by_token = drawn.float().numpy().transpose(1, 3, 0, 2, 4).copy()  # numpy is the quicker at this
    return torch.from_numpy(by_token).view(size.tokens, -1)


def forecast(history: Sequence[Computed], step: int) -> Sequence[Tensor]:
    """Each branch's hidden state at `step`, on the line through the latest two that were computed."""
    if len(history) == 1:
        return history[0].hidden
    older, newer = history
    reach = (step - older.step) / (newer.step - older.step)
    return [torch.lerp(*pair, reach) for pair in zip(older.hidden, newer.hidden, strict=True)]


def stride(sigmas: Sequence[float], step: int, drift: float, threshold: float) -> int:
    """The step cache: how many steps to take with this step's velocity.

    `drift` is the velocity's relative change for each unit of sigma, as last measured. A step is skipped
    while the change expected by then stays under `threshold`. The last step, which sets detail, never is.
    """
    last = len(sigmas) - 2
    reach = step + 1
    while reach < last and drift * abs(sigmas[reach] - sigmas[step]) < threshold:
        reach += 1
    return reach - step
