"""The vision towers of Qwen2.5-VL and Qwen3-VL, which turn a picture into tokens for the language model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.arena import lodged
from inkmill.pipeline.networks.language.model import VisionFeatures
from inkmill.pipeline.networks.vision.config import ImageProcessor, Qwen3Tower, Qwen25Tower
from inkmill.pipeline.weights.stored import Weights

Layer = Callable[[Tensor], Tensor]
_THETA = 10_000
_EPS = 1e-6


@dataclass(frozen=True)
class _Block:
    attention_norm: Layer
    qkv: Layer
    out: Layer
    mlp_norm: Layer
    mlp: Layer


class VisionTower(ABC):
    """Patches go in the order of their slots, each of which is 2x2 patches."""

    prefix: str  # of its tensors' names

    def __init__(
        self,
        config: Qwen3Tower | Qwen25Tower,
        processor: ImageProcessor,
        weights: Weights,
        device: torch.device,
    ) -> None:
        self._config = config
        self._weights = weights
        self._device = device
        self._mean = torch.tensor(processor.image_mean, device=device) * 255
        self._deviation = torch.tensor(processor.image_std, device=device) * 255
        half_head = config.hidden_size // config.num_heads // 2
        self._frequencies = (1 / _THETA ** (torch.arange(0, half_head, 2) / half_head)).to(device)
        patch = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
        self._patch_weight = self._take("patch_embed.proj.weight", config.hidden_size, *patch).flatten(1)

    @abstractmethod
    def see(self, pixels: Tensor) -> VisionFeatures:
        """`pixels` is [height, width, 3] in bytes, on the device, and a whole number of slots."""

    def _patches(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The flattened patches, and each one's row and column. A still picture fills every frame."""
        side = self._config.patch_size
        height = len(pixels) // side
        width = pixels.shape[1] // side
        normed = ((pixels.float() - self._mean) / self._deviation).to(self._patch_weight.dtype)
        patches = normed.view(height // 2, 2, side, width // 2, 2, side, 3).permute(0, 3, 1, 4, 6, 2, 5)
        frames = patches.reshape(-1, 3, 1, side, side).expand(
            -1, -1, self._config.temporal_patch_size, -1, -1
        )
        index = torch.arange(height * width, device=self._device)
        index = index.view(height // 2, 2, width // 2, 2).transpose(1, 2).flatten()
        return frames.flatten(1), index // width, index % width

    def _slots(self, pixels: Tensor) -> tuple[int, int]:
        return len(pixels) // self._config.slot_pixels, pixels.shape[1] // self._config.slot_pixels

    def _rotation(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, for turning each channel with the one that is half a head away."""
        angles = torch.cat([axis[:, None] * self._frequencies for axis in (rows, columns)], dim=1)
        cos = angles.cos()[:, None, None]
        sin = angles.sin()[:, None, None]
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def _run(self, block: _Block, x: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
        qkv = block.qkv(block.attention_norm(x)).view(len(x), 3, self._config.num_heads, -1)
        cos, sin = rotation
        turning = qkv[:, :2].float()
        qkv[:, :2] = turning * cos + turning.roll(turning.shape[-1] // 2, dims=-1) * sin
        query, key, value = qkv.permute(1, 2, 0, 3)[:, None]
        attended = functional.scaled_dot_product_attention(query, key, value, mask)
        x = x + block.out(attended[0].transpose(0, 1).flatten(1))
        return x + block.mlp(block.mlp_norm(x))

    def _block(self, index: int, norm: Callable[[str, int], Layer], mlp: Layer) -> _Block:
        at = f"blocks.{index}"
        width = self._config.hidden_size
        return _Block(
            attention_norm=norm(f"{at}.norm1", width),
            qkv=self._linear(f"{at}.attn.qkv", 3 * width, width),
            out=self._linear(f"{at}.attn.proj", width, width),
            mlp_norm=norm(f"{at}.norm2", width),
            mlp=mlp,
        )

    def _take(self, name: str, *shape: int) -> Tensor:
        return lodged(self._weights.take(f"{self.prefix}.{name}", *shape).to(self._device))

    def _linear(self, name: str, outputs: int, inputs: int) -> Layer:
        weight = self._take(f"{name}.weight", outputs, inputs)
        bias = self._take(f"{name}.bias", outputs)
        return lambda x: functional.linear(x, weight, bias)


class Qwen3VisionTower(VisionTower):
    """Every patch attends to every other, and has a learned position as well as a rotary one."""

    prefix = "model.visual"

    def __init__(
        self, config: Qwen3Tower, processor: ImageProcessor, weights: Weights, device: torch.device
    ) -> None:
        super().__init__(config, processor, weights, device)
        width = config.hidden_size
        self._patch_bias = self._take("patch_embed.proj.bias", width)
        self._positions = self._take("pos_embed.weight", config.num_position_embeddings, width)
        self._blocks = [
            self._block(index, self._norm, self._mlp(f"blocks.{index}.mlp", width, config.intermediate_size))
            for index in range(config.depth)
        ]
        self._merger = self._merge("merger", width)
        self._deep_mergers = {
            layer: self._merge(f"deepstack_merger_list.{index}", 4 * width)
            for index, layer in enumerate(config.deepstack_visual_indexes)
        }

    def see(self, pixels: Tensor) -> VisionFeatures:
        patches, rows, columns = self._patches(pixels)
        grid = self._slots(pixels)
        x = functional.linear(patches, self._patch_weight, self._patch_bias)
        x = x + self._learned_positions(rows, columns, grid).to(x.dtype)
        rotation = self._rotation(rows, columns)
        deep = []
        for index, block in enumerate(self._blocks):
            x = self._run(block, x, rotation, None)
            if index in self._deep_mergers:
                deep.append(self._deep_mergers[index](x))
        return VisionFeatures(grid, self._merger(x), deep)

    def _learned_positions(self, rows: Tensor, columns: Tensor, grid: tuple[int, int]) -> Tensor:
        """The square table of positions, stretched over the picture by bilinear interpolation."""
        side = math.isqrt(len(self._positions))
        taps = []
        shares = []
        for axis, slots in zip((rows, columns), grid, strict=True):
            exact = (axis.float() * (side - 1) / (2 * slots - 1))[:, None]
            neighbours = exact.floor() + torch.arange(2, device=self._device)
            taps.append(neighbours.long().clamp(max=side - 1))
            shares.append(1 - (exact - neighbours).abs())
        cells = (taps[0][:, :, None] * side + taps[1][:, None, :]).flatten(1)
        cell_shares = (shares[0][:, :, None] * shares[1][:, None, :]).flatten(1)
        return (self._positions[cells] * cell_shares[:, :, None]).sum(dim=1)

    def _norm(self, name: str, width: int) -> Layer:
        weight = self._take(f"{name}.weight", width)
        bias = self._take(f"{name}.bias", width)
        return lambda x: functional.layer_norm(x.view(-1, width), (width,), weight, bias, _EPS)

    def _mlp(self, name: str, width: int, hidden: int) -> Layer:
        first = self._linear(f"{name}.linear_fc1", hidden, width)
        second = self._linear(f"{name}.linear_fc2", width, hidden)
        return lambda x: second(functional.gelu(first(x), approximate="tanh"))

    def _merge(self, name: str, normed_width: int) -> Layer:
        merged = 4 * self._config.hidden_size
        norm = self._norm(f"{name}.norm", normed_width)
        first = self._linear(f"{name}.linear_fc1", merged, merged)
        second = self._linear(f"{name}.linear_fc2", self._config.out_hidden_size, merged)
        return lambda x: second(functional.gelu(first(norm(x).view(-1, merged))))


class Qwen25VisionTower(VisionTower):
    """In most layers a patch attends only within its window, which a mask marks out."""

    prefix = "visual"

    def __init__(
        self, config: Qwen25Tower, processor: ImageProcessor, weights: Weights, device: torch.device
    ) -> None:
        super().__init__(config, processor, weights, device)
        merged = 4 * config.hidden_size
        self._window_patches = config.window_size // config.slot_pixels * 2
        self._unwindowed = config.fullatt_block_indexes
        self._blocks = [
            self._block(index, self._norm, self._mlp(f"blocks.{index}.mlp")) for index in range(config.depth)
        ]
        self._merger_norm = self._norm("merger.ln_q", config.hidden_size)
        self._merger_in = self._linear("merger.mlp.0", merged, merged)
        self._merger_out = self._linear("merger.mlp.2", config.out_hidden_size, merged)

    def see(self, pixels: Tensor) -> VisionFeatures:
        patches, rows, columns = self._patches(pixels)
        x = functional.linear(patches, self._patch_weight)
        rotation = self._rotation(rows, columns)
        windows = rows // self._window_patches * len(x) + columns // self._window_patches
        mask = x.new_zeros(len(x), len(x)).masked_fill_(windows[:, None] != windows, -math.inf)
        for index, block in enumerate(self._blocks):
            x = self._run(block, x, rotation, None if index in self._unwindowed else mask)
        slots = self._merger_norm(x).view(len(x) // 4, -1)
        return VisionFeatures(self._slots(pixels), self._merger_out(functional.gelu(self._merger_in(slots))))

    def _norm(self, name: str, width: int) -> Layer:
        weight = self._take(f"{name}.weight", width)
        return lambda x: functional.rms_norm(x, (width,), weight, _EPS)

    def _mlp(self, name: str) -> Layer:
        width = self._config.hidden_size
        hidden = self._config.intermediate_size
        gate = self._linear(f"{name}.gate_proj", hidden, width)
        up = self._linear(f"{name}.up_proj", hidden, width)
        down = self._linear(f"{name}.down_proj", width, hidden)
        return lambda x: down(functional.silu(gate(x)) * up(x))
