"""The noise level at each step, as diffusers' flow-matching scheduler spaces them. No torch here."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from inkmill.pipeline.checkpoint import ConfigFile


class SchedulerConfig(ConfigFile):
    num_train_timesteps: PositiveInt = 1000
    shift: float = 1.0
    use_dynamic_shifting: bool = False
    time_shift_type: Literal["exponential", "linear"] = "exponential"
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: int = 256
    max_image_seq_len: int = 4096
    shift_terminal: float | None = None
    invert_sigmas: bool = False
    use_karras_sigmas: bool = False
    use_exponential_sigmas: bool = False
    use_beta_sigmas: Literal[False] = False
    stochastic_sampling: Literal[False] = False

    def with_shift(self, shift: float | None) -> "SchedulerConfig":
        """This scheduler with a job's fixed shift, if it has one, in place of its own spacing."""
        if shift is None:
            return self
        return SchedulerConfig(
            shift=shift, num_train_timesteps=self.num_train_timesteps, invert_sigmas=self.invert_sigmas
        )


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
