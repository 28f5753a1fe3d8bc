"""The configuration files that describe a whole checkpoint. No torch here."""

from typing import Literal

from pydantic import Field, PositiveInt

from inkmill.pipeline.checkpoint import Checkpoint, ConfigFile


class ModelIndex(ConfigFile):
    """model_index.json, which names the checkpoint's pipeline in diffusers."""

    pipeline: str = Field(alias="_class_name")
    sample_sigmas: tuple[float, ...] | None = Field(None, min_length=1)  # a distilled checkpoint's schedule


class Defaults(ConfigFile):
    resolution: PositiveInt = 1024
    num_inference_steps: PositiveInt = 40
    true_cfg_scale: float = 1.0


class Extras(ConfigFile):
    """inkmill.json: what a checkpoint may say of itself beyond the published layout."""

    format: Literal[1] = 1
    description: str | None = None
    examples: tuple[str, ...] = ()  # prompts to try
    writes: bool = True  # whether its encoder is a language model worth listening to
    defaults: Defaults = Defaults()

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Extras":
        return checkpoint.read("inkmill.json", cls) if checkpoint.has("inkmill.json") else cls()
