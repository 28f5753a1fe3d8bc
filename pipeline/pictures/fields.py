"""The input fields that every picture family has, whether it is native or forwarded."""

from pydantic import Field

from inkmill.pipeline.declared import ADDED, LONG_TEXT, Declaration, ImageLink, idle
from inkmill.pipeline.pictures.sizes import LEAST_SIDE
from inkmill.pipeline.pictures.write import OutputFormat


class ImageRequest(Declaration):
    """Text to image, or an edit when there are reference images."""

    prompt: str = Field(
        description="What to draw, or how to change the references. It may be empty.",
        json_schema_extra=LONG_TEXT,
    )
    images: list[ImageLink] = Field(
        [], description="Reference images: data URLs, base64, http(s) URLs, `job:ID` or `job:ID/INDEX`."
    )
    width: int | None = Field(None, ge=LEAST_SIDE, description="The output's width, in pixels.")
    height: int | None = Field(None, ge=LEAST_SIDE, description="Like `width`.")
    size: str | None = Field(
        None,
        description="`width` and `height` together, as WxH.",
        examples=["1024x768"],
        json_schema_extra={"x-alias": True},
    )
    n: int = Field(1, ge=1, title="Count", description="How many images to make.")
    num_inference_steps: int | None = Field(None, ge=1, description="More steps take longer and add detail.")
    seed: int | None = Field(
        None, ge=0, lt=2**63, description="Drawn at random if left out, or -1. Image i uses `seed + i`."
    )
    output_format: OutputFormat = Field(
        "png", description="JPEG is composited on white.", json_schema_extra={"x-folded": True}
    )
    output_quality: int | None = Field(
        None, ge=1, le=100, description="For JPEG and WebP. By default it is 95.", json_schema_extra=ADDED
    )
    exact_size: bool = Field(
        True,
        description="With false, sizes are rounded down to the model's grid, and an edit keeps the size that "
        "it was drawn at.",
        json_schema_extra=ADDED,
    )
    reference_seeds: list[int] | None = Field(
        None,
        max_length=100,
        description="The seeds that made the references. An output with one of them gets other noise. By "
        "default they are read from the files.",
        json_schema_extra=ADDED,
    )


def idle_output_fields(request: ImageRequest) -> list[str]:
    """Warn of each output field that has no effect."""
    if request.output_format != "png":
        return []
    return idle(request, ["output_quality"], "on a PNG, which is lossless")
