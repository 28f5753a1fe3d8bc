"""The settings that choose a model, and how it runs on a device."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from inkmill.infra.settings.section import LIST, Section

Precision = Literal["bf16", "fp32", "fp8", "int8"]


class ModelSection(Section):
    """Model"""

    model: str | None = None
    """A hub id, a folder, `sandbox`, or its name on --upstream. Default: the family's own."""
    family: str | None = None
    """A built-in family, such as qwen-image or qwen-image-edit, or a plug-in. Default: that of --model."""
    models: Annotated[str, LIST] = ""
    """In place of --model, several on one device: comma-separated [NAME=]FAMILY[:MODEL] or [NAME=]MODEL."""
    more_models: Annotated[str, LIST] = ""
    """Other models to take jobs for, whose workers you start yourself. It has the form of --models."""
    revision: str | None = None
    """A branch, tag or commit of a hub id."""
    transformer: str | None = None
    """A .safetensors or .gguf file, on disk or as OWNER/REPO/PATH on the hub, that replaces this part."""
    text_encoder: str | None = None
    """The same, for the encoder. A GGUF's vision tower is a second file, after a comma."""
    vae: str | None = None
    """The same, for the autoencoder."""
    model_name: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,200}$")] | None = None
    """What clients put in `model`. Default: the id, or the folder's name."""
    loras: str | None = None
    """A folder, or s3://BUCKET/PREFIX, of NAME.safetensors adapters that jobs may ask for."""
    no_writing: bool = False
    """Refuse prompt rewriting and text output, and leave the encoder's text head unloaded."""


class EngineSection(Section):
    """Engine"""

    device: Annotated[str | None, LIST] = None
    """cpu, cuda or cuda:N. `up` deals a comma-separated list out to its workers. Default: CUDA if present."""
    precision: Precision | None = None
    """bf16, fp32, int8 or fp8, for the transformer. Default: bf16 on CUDA, fp32 on a CPU."""
    encoder_precision: Precision | None = None
    """The same choice, for the encoder."""
    keep_bf16: Annotated[str, LIST] = ""
    """Comma-separated patterns for the layers that int8 and fp8 leave alone."""
    prefix_fp8: Literal["none", "values", "both"] = "none"
    """What the prefix cache holds in fp8: none, values, or both keys and values."""
    kernels: Literal["hopper", "fused", "plain"] | None = None
    """hopper, fused or plain. Default: the fastest that the device runs."""
    gpus: PositiveInt = 1
    """Split each step over this many GPUs, counting up from --device."""
    offload: bool = False
    """Keep the encoder's layers in host memory."""
    cache_gib: NonNegativeFloat = 16
    """Device memory for the prefixes and references that are kept across jobs."""
    memory_gib: PositiveFloat | None = None
    """Use no more of the device's memory than this."""
