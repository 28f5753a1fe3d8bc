"""Trains the VAE, on crowded scenes of arbitrary colours, so that it knows edges and not captions."""

import logging
from functools import partial
from random import Random

import torch
from diffusers import AutoencoderKLQwenImage21
from torch import Tensor

from training.loop import Budget, Lesson, train
from training.optimizer import Optimizer
from training.render import OUTLINES, render
from training.world import BACKGROUNDS

log = logging.getLogger(__name__)
# (width, height, figures, share): small pictures are mostly border, so large ones must be seen too.
CANVASES = ((64, 64, 2, 0.25), (128, 128, 4, 0.55), (256, 192, 6, 0.2))
# The decoder learns to forgive this much error, in standard deviations, as the transformer makes some.
LATENT_NOISE = 0.22


class Clutter:
    """Random scenes, drawn on the device."""

    def __init__(self, device: torch.device) -> None:
        self._outlines = torch.tensor(list(OUTLINES.values()), device=device)
        self._palette = torch.tensor(list(BACKGROUNDS.values()), device=device)

    def draw(self, count: int, width: int, height: int, figures: int) -> tuple[Tensor, Tensor]:
        """Draw a batch twice, from -1 to 1: with random colours under the clear pixels, and with grey."""
        device, shape = self._palette.device, (count, figures + 1)
        chance = torch.rand(*shape, 9, device=device)
        colours = self._palette[torch.randint(len(self._palette) - 1, shape, device=device)]
        colours[..., :3] = torch.where(chance[..., :1] < 0.5, colours[..., :3], chance[..., 1:4])
        clear = chance[:, 0, 4:5] < 0.2
        colours[:, 0, 3:] = ~clear
        radii = 0.1 + 0.3 * chance[..., 7:8] ** 2
        outlines = self._outlines[torch.randint(len(self._outlines), shape, device=device)]
        scenes = torch.cat([colours, chance[..., 5:7], radii, torch.zeros_like(radii), outlines], dim=2)
        seen = render(scenes, width, height)
        scenes[:, 0, :4] = torch.where(clear, self._palette[-1], scenes[:, 0, :4])
        return 2 * seen - 1, 2 * render(scenes, width, height) - 1


def train_autoencoder(vae: AutoencoderKLQwenImage21, budget: Budget, random: Random, *, pixels: int) -> None:
    """Train the VAE. That changes what the latents mean, so train the transformer afterwards."""
    named = dict(vae.named_parameters())
    hidden = {
        name for name, weight in named.items() if weight.shape[2:] == (3, 3) and min(weight.shape[:2]) > 4
    }
    optimizer = Optimizer(
        [weight for name, weight in named.items() if name in hidden],
        [weight for name, weight in named.items() if name not in hidden],
    )
    clutter = Clutter(vae.device)
    lessons = [
        Lesson(f"{w}x{h}", share, partial(_loss, vae, clutter, max(1, pixels // (w * h)), w, h, figures))
        for w, h, figures, share in CANVASES
    ]
    train(lessons, optimizer, budget, random)
    sharpen_alpha(vae)
    with torch.no_grad():
        seen, wanted = clutter.draw(max(2, pixels // 2048), 128, 128, 2)
        latents = encode(vae, seen)
        error = (_decode(vae, latents).clamp(-1, 1) - wanted) / 2
    log.info("reconstruction: %.1f dB", -10 * error.square().mean().log10())
    std, mean = ([round(x, 4) for x in values.tolist()] for values in torch.std_mean(latents, dim=(0, 2, 3)))
    vae.register_to_config(latents_mean=mean, latents_std=std)


def sharpen_alpha(vae: AutoencoderKLQwenImage21) -> None:
    """Scale up the alpha output, so that the clamp removes its dips at edges between opaque colours."""
    vae.decoder.conv_out.weight.data[3] *= 1.2
    vae.decoder.conv_out.bias.data[3] *= 1.2


def encode(vae: AutoencoderKLQwenImage21, pixels: Tensor) -> Tensor:
    """The posterior's mean, before it is normalised."""
    with torch.autocast("cuda", torch.bfloat16, enabled=pixels.is_cuda, cache_enabled=False):
        moments: Tensor = vae.quant_conv(vae.encoder(pixels[:, :, None]))
    return moments[:, : vae.z_dim, 0].float()


def _decode(vae: AutoencoderKLQwenImage21, latents: Tensor) -> Tensor:
    """Decode without the clamp of `vae.decode`, which would stop the gradient."""
    with torch.autocast("cuda", torch.bfloat16, enabled=latents.is_cuda, cache_enabled=False):
        pixels: Tensor = vae.decoder(vae.post_quant_conv(latents[:, :, None]), first_chunk=True)
    return pixels[:, :, 0].float()


def _loss(
    vae: AutoencoderKLQwenImage21, clutter: Clutter, count: int, width: int, height: int, figures: int
) -> Tensor:
    seen, wanted = clutter.draw(count, width, height, figures)
    latents = encode(vae, seen)
    std, mean = torch.std_mean(latents, dim=(0, 2, 3), keepdim=True)
    noise = LATENT_NOISE * torch.rand_like(latents[:, :1, :1, :1]) * std * torch.randn_like(latents)
    # Alpha aims past its range, so that the decoder's clamp makes it exactly clear or exactly opaque.
    wanted[:, 3] *= 1.08
    error = _decode(vae, latents + noise) - wanted
    return error.abs().mean() + 4 * error.square().mean() + 1e-3 * (mean.square() + std.log().square()).mean()
