import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_shift
from diffusers.utils.torch_utils import randn_tensor

from inkmill.pipeline.diffusion.denoiser import noise
from inkmill.pipeline.diffusion.schedule import SchedulerConfig, schedule
from inkmill.pipeline.pictures.sizes import Size


@pytest.mark.parametrize(
    "values",
    [
        {"use_dynamic_shifting": True, "shift_terminal": 0.02, "max_shift": 0.9, "max_image_seq_len": 8192},
        {
            "use_dynamic_shifting": True,
            "time_shift_type": "linear",
            "base_shift": 0.7,
            "base_image_seq_len": 16,
        },
        {"shift": 3.0, "use_karras_sigmas": True},
        {"shift": 0.5, "use_exponential_sigmas": True, "shift_terminal": 0.1},
        {"invert_sigmas": True},
    ],
)
@pytest.mark.parametrize(("tokens", "steps"), [(4, 2), (4096, 40), (16384, 200)])
def test_the_schedule_is_diffusers(values, tokens, steps):
    theirs = FlowMatchEulerDiscreteScheduler(**values)
    shift = (
        theirs.config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
    )
    theirs.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=calculate_shift(tokens, *shift))
    assert schedule(SchedulerConfig(**values), tokens, steps) == pytest.approx(
        theirs.sigmas.tolist(), abs=1e-6
    )


def test_one_step_goes_from_pure_noise_to_none():
    assert schedule(SchedulerConfig(use_dynamic_shifting=True, shift_terminal=0.02), 4096, 1) == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_noise_is_what_diffusers_draws(dtype):
    theirs = randn_tensor((1, 1, 6, 2, 4), torch.Generator().manual_seed(2**63), dtype=dtype)
    assert torch.equal(noise(2**63, 6, Size(64, 32), dtype), theirs.view(6, 8).T.float())
