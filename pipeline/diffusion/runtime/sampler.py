"""Flow matching with Euler steps, and the two ways of skipping some."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.diffusion.denoiser import Denoiser, Move
from inkmill.pipeline.diffusion.task import Computed, ImageSample, Recipe


class Advanced(NamedTuple):
    """A sample's state after a pass. It is applied only once the whole batch has succeeded."""

    step: int
    latents: Tensor
    velocity: Tensor
    history: Sequence[Computed]


def draw(denoiser: Denoiser[Any], batch: Sequence[ImageSample]) -> tuple[list[Advanced], Moment | None]:
    """One pass over the batch, which changes no sample. The moment is that of `Pass.nearly_done`."""
    if not batch:
        return [], None
    moves: list[Move[Any]] = [
        Move(branch, sample.latents, sample.step) for sample in batch for branch in sample.recipe.branches
    ]
    outputs, nearly_done = denoiser.advance(moves)
    hidden = iter(outputs)
    results = [_euler(denoiser, sample, [next(hidden) for _ in sample.recipe.branches]) for sample in batch]
    return results, nearly_done


def _euler(denoiser: Denoiser[Any], sample: ImageSample, hidden: Sequence[Tensor]) -> Advanced:
    """Take the step that was computed, and any that are skipped or forecast after it."""
    recipe = sample.recipe
    sigmas = recipe.sigmas
    velocity = guided_velocity(denoiser, recipe, hidden, sample.step)
    step = sample.step + _stride(sample, velocity)
    latents = sample.latents.add(velocity, alpha=sigmas[step] - sigmas[sample.step])
    if recipe.computed is None:
        return Advanced(step, _within_mask(sample, latents, step), velocity, ())
    # A copy, because a view would keep the whole batch's rows alive.
    history = (*sample.history[-1:], Computed(sample.step, [rows.clone() for rows in hidden]))
    while step < sample.steps and step not in recipe.computed:
        velocity = guided_velocity(denoiser, recipe, forecast(history, step), step)
        latents = latents.add(velocity, alpha=sigmas[step + 1] - sigmas[step])
        step += 1
    return Advanced(step, _within_mask(sample, latents, step), velocity, history)


def guided_velocity(denoiser: Denoiser[Any], recipe: Recipe, hidden: Sequence[Tensor], step: int) -> Tensor:
    """The one velocity that a step follows, from the last block's output for each guidance branch."""
    branches = zip(recipe.branches, hidden, strict=True)
    wanted, *unwanted = (denoiser.read_out(branch, rows, step) for branch, rows in branches)
    if not unwanted:
        return wanted
    return denoiser.guide(wanted, unwanted[0], recipe.request.guidance)


def _within_mask(sample: ImageSample, latents: Tensor, step: int) -> Tensor:
    """Outside a mask, put back the original as it would be at this step's level of noise."""
    unmasked = sample.recipe.unmasked
    if unmasked is None or sample.noise is None:
        return latents
    noised = torch.lerp(unmasked.latents, sample.noise, sample.recipe.sigmas[step])
    return torch.where(unmasked.changes, latents, noised)


def _stride(sample: ImageSample, velocity: Tensor) -> int:
    """How many steps this velocity serves, which is more than one only under the step cache."""
    threshold = sample.recipe.request.step_cache
    if not threshold or sample.velocity is None:
        return 1
    sigmas = sample.recipe.sigmas
    change = float((velocity - sample.velocity).norm() / velocity.norm())
    drift = change / max(abs(sigmas[sample.step] - sigmas[sample.velocity_step]), 1e-9)
    return stride(sigmas, sample.step, drift, threshold)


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
