"""The autoencoders' dimensions. A missing key means what it does to diffusers. No torch here."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from inkmill.pipeline.pictures.sizes import Size

STRIP_PIXELS = 600_000  # Decoding takes about 2 KB a pixel at full size.
_STRIP_OVERLAP_ROWS = 128
_DECODING_OPERATIONS = 120  # for each pixel, and each pair of channels in a block


class VaeConfig(BaseModel):
    """The dimensions that Qwen's two have, and the work and memory that follow from them."""

    model_config = ConfigDict(frozen=True)

    base_dim: PositiveInt = 96
    z_dim: PositiveInt
    dim_mult: tuple[int, ...]
    num_res_blocks: PositiveInt = 2
    temperal_downsample: tuple[bool, ...]
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]

    @property
    def decoder_width(self) -> int:
        return self.base_dim

    def decoding_operations(self, size: Size) -> float:
        """Each level of the decoder has a quarter of the pixels of the one before."""
        levels = enumerate(self.dim_mult)
        pairs = sum((self.decoder_width * multiple) ** 2 / 4**level for level, multiple in levels)
        return float(_DECODING_OPERATIONS * size.pixels * pairs * (self.num_res_blocks + 1))

    def decoding_bytes(self, size: Size, value_bytes: int) -> int:
        width = self.decoder_width * max(self.dim_mult[:2])
        overlap = _STRIP_OVERLAP_ROWS * size.width if size.pixels > STRIP_PIXELS else 0
        return (min(size.pixels, STRIP_PIXELS) + overlap) * 4 * width * value_bytes + 128 * size.pixels

    def encoding_bytes(self, size: Size, value_bytes: int) -> int:
        return size.pixels * 6 * self.base_dim * self.dim_mult[0] * value_bytes


class RgbaVaeConfig(VaeConfig):
    """Qwen-Image-2.1's, whose four halvings make a latent of 16x16 pixels."""

    decoder_base_dim: PositiveInt | None = 144
    z_dim: PositiveInt = 64
    dim_mult: tuple[int, ...] = Field((1, 2, 4, 8, 8), min_length=5, max_length=5)
    temperal_downsample: tuple[bool, ...] = Field((False, True, True, True), min_length=4)
    in_channels: Literal[4] = 4
    out_channels: Literal[4] = 4
    is_residual: Literal[True] = True
    patch_size: Literal[1] | None = None

    @property
    def decoder_width(self) -> int:
        return self.decoder_base_dim or self.base_dim


class WanVaeConfig(VaeConfig):
    """Qwen-Image's, whose three halvings make a latent of 8x8 pixels. A token is 2x2 of those."""

    z_dim: PositiveInt = 16
    dim_mult: tuple[int, ...] = Field((1, 2, 4, 4), min_length=4, max_length=4)
    temperal_downsample: tuple[bool, ...] = Field((False, True, True), min_length=3, max_length=3)
    attn_scales: tuple[float, ...] = Field((), max_length=0)
    input_channels: Literal[3] = 3


class VideoVaeConfig(BaseModel):
    """HunyuanImage's, whose four halvings make a latent of 16x16 pixels. The defaults are the published."""

    model_config = ConfigDict(frozen=True)

    block_out_channels: tuple[int, ...] = Field((128, 256, 512, 1024, 1024), min_length=5, max_length=5)
    latent_channels: PositiveInt = 32
    layers_per_block: PositiveInt = 2
    ffactor_spatial: Literal[16] = 16
    ffactor_temporal: Literal[1, 2, 4] = 4
    scaling_factor: float | None = None
    shift_factor: float | None = None
    downsample_match_channel: Literal[True] = True
    upsample_match_channel: Literal[True] = True

    @property
    def z_dim(self) -> int:
        return self.latent_channels

    def decoding_operations(self, size: Size) -> float:
        total = 0.0
        for level, width in enumerate(self.block_out_channels):
            frames = min(self.ffactor_temporal, 2 ** (4 - level))
            convolutions = 2 * self.layers_per_block + 4  # The doubling costs about as much as two.
            total += 18 * (3 * frames - 2) * convolutions * width**2 * size.pixels / 4**level
        return total

    def decoding_bytes(self, size: Size, value_bytes: int) -> int:
        return 5 * self.ffactor_temporal * size.pixels * self.block_out_channels[0] * value_bytes

    def encoding_bytes(self, size: Size, value_bytes: int) -> int:
        return self.decoding_bytes(size, value_bytes)
