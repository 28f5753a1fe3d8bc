"""What a family builds its denoiser from. It applies the operator's choices of device and format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.kernels.formats import KeptLayers
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.select import DeviceSetup
from inkmill.pipeline.kernels.self_check import check_kernels
from inkmill.pipeline.networks.dit.blocks import Block, Blocks
from inkmill.pipeline.networks.dit.sharding import ProcessGroup, ShardedBlocks
from inkmill.pipeline.networks.language.config import LanguageConfig
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.weights.stored import Weights

TOKEN_BUDGET = 4096  # One 1024x1024 image fills an H100, and more rows only make everyone wait.

# Opens a component's weights, given its folder's name, the device and the precision.
Opener = Callable[[str, torch.device, torch.dtype], Weights]


@dataclass(frozen=True)
class Parts:
    """Opens a checkpoint's components with the operator's device, number formats and kernels."""

    options: EngineOptions
    setup: DeviceSetup
    opener: Opener
    cache: Cache
    kept: KeptLayers
    group: ProcessGroup | None  # if this is one of several ranks

    @property
    def device(self) -> torch.device:
        return self.setup.device

    @property
    def records_graphs(self) -> bool:
        """Whether the transformer's short passes can be replayed, which those of several ranks cannot."""
        return self.device.type == "cuda" and not self.group

    def weights(self, component: str) -> Weights:
        return self.opener(component, self.device, self.setup.dtype)

    def transformer(self, head_dim: int, width: int, eps: float = 1e-6) -> MatrixLoader:
        """A loader for the transformer's matrices, with the fastest kernels that suit its shape."""
        kernels = self.setup.kernels(head_dim, width, eps)
        weights = self.weights("transformer")
        return MatrixLoader(weights, self.device, kernels, self.setup.format, self.kept, lodges=True)

    def blocks(self, blocks: Sequence[Block], kernels: Kernels) -> Blocks:
        """The transformer's stack, once the kernels have been proved on this device at its widths."""
        kinds = {
            (streams[0].data.shape, streams[0].format): streams[0]
            for block in blocks
            for streams in block.products
        }
        kernels.check_products(list(kinds.values()), TOKEN_BUDGET)
        check_kernels(kernels, self.device, blocks[0].shape, {form for _, form in kinds})
        return ShardedBlocks(blocks, kernels, self.group) if self.group else Blocks(blocks, kernels)

    def text_encoder(self, config: LanguageConfig) -> MatrixLoader:
        """A loader for a language model that reads prompts, in `--encoder-precision`."""
        kernels = self.setup.encoder_kernels(config.head_dim, config.rms_norm_eps, config.shared_heads)
        weights = self.weights("text_encoder")
        return MatrixLoader(weights, self.device, kernels, self.setup.encoder_format, self.kept)
