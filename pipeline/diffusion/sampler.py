"""Flow matching with Euler steps."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkmill.pipeline.families.qwen_image_21.config import SchedulerConfig
from inkmill.pipeline.pictures.sizes import Size


def schedule(
    config: SchedulerConfig, tokens: int, steps: int, own: Sequence[float] | None = None
) -> list[float]:
    """The noise level before each step, and after the last. `own` is a distilled checkpoint's schedule."""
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
    if config.shift_terminal and len(sigmas) > 1:  # a lone step starts at 1, and has nothing to stretch
        sigmas = 1 - (1 - sigmas) / ((1 - sigmas[-1]) / (1 - config.shift_terminal))
    first, last, ramp = float(sigmas[0]), float(sigmas[-1]), np.linspace(0, 1, len(sigmas))
    if config.use_karras_sigmas:
        sigmas = ((first ** (1 / 7) * (1 - ramp) + last ** (1 / 7) * ramp) ** 7).astype(np.float32)
    elif config.use_exponential_sigmas:
        sigmas = (first * (last / first) ** ramp).astype(np.float32)
    levels = [*map(float, sigmas), 0.0]
    return [1 - level for level in levels] if config.invert_sigmas else levels


def noise(seed: int, channels: int, size: Size, dtype: torch.dtype) -> Tensor:
    """[tokens, channels]: what diffusers draws from a CPU generator, which depends on the precision."""
    drawn = torch.randn(channels, size.tokens, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return drawn.T.contiguous().float()


def guide(velocities: Sequence[Tensor], scale: float) -> Tensor:
    """Push the prompt's velocity away from the negative prompt's, if there is one."""
    if len(velocities) == 1:
        return velocities[0]
    wanted, unwanted = velocities
    return unwanted + scale * (wanted - unwanted)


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
