"""How much of the device a job will take, known before it starts."""

from dataclasses import dataclass

from inkmill.pipeline.diffusion.task import ImageTask
from inkmill.pipeline.families.qwen_image_21.config import SLOT_PIXELS, Config
from inkmill.pipeline.networks.vae.autoencoder import STRIP_PIXELS
from inkmill.pipeline.pictures.sizes import Size

_FP8_SHARE = {"none": 1, "values": 0.78, "both": 0.55}  # with the scales, and one layer expanded


@dataclass(frozen=True)
class Footprint:
    config: Config
    value_bytes: int
    prefix_fp8: str
    token_budget: int
    gpus: int  # each holds its share of the heads

    @property
    def workspace_bytes(self) -> int:
        """Set aside once, for whichever operation is running: a full batch, or decoding a strip."""
        return max(self._pass_bytes(2 * self.token_budget), self._decode_bytes(Size(1024, 1024)))

    def task_bytes(self, task: ImageTask) -> int:
        """What it holds throughout, and what its largest operation needs beyond the workspace."""
        model, recipe = self.config.transformer, task.recipe
        sizes = [reference.size for reference in task.references]
        branches = len(task.instructions)
        # Each link keeps all the text before it, and joining two takes a copy for a moment.
        lead = sum(map(len, task.leads))
        written = task.writing.max_tokens if task.writing else 0
        text = lead * (len(sizes) + branches) + 2 * (sum(map(len, task.instructions)) + written)
        kept = (
            (task.adapter.nbytes if task.adapter else 0)
            + self._writing_bytes(task)
            + self._prefix_bytes(text)
            + sum(map(self._reference_bytes, sizes))
            + 4
            * recipe.size.tokens
            * (3 * len(task.samples) * model.in_channels + 2 * branches * model.attention_head_dim)
            + 4 * 5 * model.width * len(recipe.sigmas)
        )
        uncompressed = self.prefix_fp8 != "none"
        largest = max(
            self._pass_bytes(max([branches * recipe.size.tokens, *map(len, task.instructions)])),
            self._decode_bytes(recipe.size),
            *(self._encode_bytes(size) for size in sizes),
            *(
                self._pass_bytes(size.tokens) + uncompressed * self._prefix_bytes(size.tokens)
                for size in sizes
            ),
        )
        return kept + max(0, largest - self.workspace_bytes)

    def _writing_bytes(self, task: ImageTask) -> int:
        """Each token's turn makes a new copy of the keys and values before it lets go of the old."""
        if not task.writing:
            return 0
        slots = sum(reference.size.pixels // SLOT_PIXELS**2 for reference in task.references)
        tokens = slots + sum(map(len, task.writing.stretches)) + task.writing.max_tokens
        return 2 * tokens * self._encoder_token_bytes

    @property
    def _encoder_token_bytes(self) -> int:
        language = self.config.language
        return (
            2
            * language.num_hidden_layers
            * language.num_key_value_heads
            * language.head_dim
            * self.value_bytes
        )

    def _prefix_bytes(self, tokens: int) -> int:
        model = self.config.transformer
        return 2 * model.num_layers * tokens * model.width * self.value_bytes // self.gpus

    def _reference_bytes(self, size: Size) -> int:
        prefix = _FP8_SHARE[self.prefix_fp8] * self._prefix_bytes(size.tokens)
        slot = self._encoder_token_bytes + 4 * self.config.language.hidden_size * self.value_bytes
        return int(prefix) + size.pixels // SLOT_PIXELS**2 * slot

    def _pass_bytes(self, rows: int) -> int:
        model = self.config.transformer
        return rows * (10 * model.width + 4 * model.hidden) * self.value_bytes

    def _decode_bytes(self, size: Size) -> int:
        vae = self.config.vae
        width = (vae.decoder_base_dim or vae.base_dim) * max(vae.dim_mult[:2])
        halo = 4 * SLOT_PIXELS * size.width if size.pixels > STRIP_PIXELS else 0
        return (min(size.pixels, STRIP_PIXELS) + halo) * 4 * width * self.value_bytes + 128 * size.pixels

    def _encode_bytes(self, size: Size) -> int:
        vae = self.config.vae
        return size.pixels * 6 * vae.base_dim * vae.dim_mult[0] * self.value_bytes
