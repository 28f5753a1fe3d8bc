"""How much of a GPU HunyuanImage takes, and how many of its experts must stay on the host. No torch here."""

import math
import os
from dataclasses import dataclass, replace

from inkmill.pipeline.device.gpus import Gpu, gib
from inkmill.pipeline.diffusion.cost import value_bytes
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.hunyuan_image.config import ModelConfig
from inkmill.pipeline.pictures.sizes import Size

_FETCH_BUFFERS = 2
_JOB_TOKENS = 24_000  # whose keys and values a job with three references keeps


@dataclass(frozen=True)
class Budget:
    """The memory of one of `options.gpus` devices."""

    config: ModelConfig
    options: EngineOptions

    def own_experts(self, layer: int, rank: int = 0) -> range:
        """The first ranks have the most."""
        count = self.config.experts(layer)
        return range(*(math.ceil(count * edge / self.options.gpus) for edge in (rank, rank + 1)))

    @property
    def layer_bytes(self) -> list[int]:
        """Of each layer's experts."""
        layers = range(self.config.num_hidden_layers)
        size = value_bytes(self.options.precision, self.options)
        return [len(self.own_experts(i)) * self.config.expert_parameters(i) * size for i in layers]

    @property
    def other_bytes(self) -> int:
        """All that must be on the device: the other weights, a job's keys and values, and its decoding."""
        config = self.config
        size = value_bytes(None, self.options)
        width = config.hidden_size
        tower = config.vit
        ends = 2 * config.vocab_size * width + 9 * width * (width + 2 * config.patch_embed_hidden_dim)
        seeing = (
            tower.num_hidden_layers
            * tower.hidden_size
            * (4 * tower.hidden_size + 2 * tower.intermediate_size)
        )
        autoencoder = 900 * config.vae.block_out_channels[-1] ** 2
        keys = _JOB_TOKENS * math.prod(config.cache_row)
        side = config.image_base_size
        return (
            config.attention_parameters * value_bytes(self.options.precision, self.options)
            + (ends + 8 * width**2 + seeing + autoencoder + keys) * size
            + config.vae.decoding_bytes(Size(side, side), size)
        )

    @property
    def whole_bytes(self) -> int:
        return self.other_bytes + sum(self.layer_bytes)

    def host_share(self, device_bytes: int) -> float:
        """The share of each layer's experts that does not fit. It is above 1 if the rest does not either."""
        layers = self.layer_bytes
        lacking = self.whole_bytes - device_bytes
        if lacking <= 0:
            return 0
        return lacking / max(1, sum(layers) - _FETCH_BUFFERS * max(layers))

    def fits(self, gpu: Gpu) -> bool:
        device_bytes = gpu.memory_bytes
        if self.options.memory_gib:
            device_bytes = min(device_bytes, int(self.options.memory_gib * 2**30))
        share = self.host_share(device_bytes)
        if not self.options.offload:
            return share == 0
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return share <= 1 and self.options.gpus * share * sum(self.layer_bytes) < 0.9 * host_bytes

    def check(self, gpu: Gpu, source: str) -> None:
        """Raise SetupError, with the settings that would fit, if these do not."""
        if self.fits(gpu):
            return
        plain = replace(self.options, precision=None, offload=False, gpus=1)
        ways = {
            "--precision int8 (lossy)": replace(plain, precision="int8"),
            "--offload (exact but slower)": replace(plain, offload=True),
            "--precision int8 --offload": replace(plain, precision="int8", offload=True),
        }
        fitting = [flags for flags, way in ways.items() if Budget(self.config, way).fits(gpu)]
        cards = (count for count in range(2, 17) if Budget(self.config, replace(plain, gpus=count)).fits(gpu))
        if count := next(cards, None):
            fitting.append(f"--gpus {count}")
        needed = gib(self.whole_bytes)
        remedy = (
            f"It would fit with {', or '.join(fitting)}." if fitting else "Use a larger GPU, or --upstream."
        )
        has = f"the {gpu.name} has {gib(gpu.memory_bytes)}"
        if self.options.offload:
            has += ", and cannot leave enough on the host"
        raise SetupError(f"{source} needs about {needed} of GPU memory, and {has}. {remedy}")
