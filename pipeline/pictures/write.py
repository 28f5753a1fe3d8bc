"""Makes a job's files. The same pixels, model and seed always give the same bytes."""

import io
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from xml.sax.saxutils import escape

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.pictures.png import encode_png
from inkmill.pipeline.pictures.sizes import REFERENCE_MULTIPLE

OutputFormat = Literal["png", "webp", "jpeg"]

_PREVIEW_SIDE = 256
_USUAL_QUALITY = 95
_STRIP_ROWS = 128
_SCALERS = ThreadPoolExecutor(16, "scale")
# IPTC's term for media made by a generative model, which search engines and photo libraries read.
AI_GENERATED = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
# And its term for a picture of which such a model changed only a part.
AI_EDITED = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
_XMP = (
    '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/"'
    ' xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:inkmill="urn:inkmill:xmp:1">'
    "<Iptc4xmpExt:DigitalSourceType>{source}</Iptc4xmpExt:DigitalSourceType>"
    "<Iptc4xmpExt:AISystemUsed>{model}</Iptc4xmpExt:AISystemUsed>"
    "<xmp:CreatorTool>inkmill</xmp:CreatorTool><inkmill:Seed>{seed}</inkmill:Seed>"
    '</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="r"?>'
)


def write_picture(
    pixels: NDArray[np.uint8],
    output_format: OutputFormat,
    *,
    model: str,
    seed: int,
    quality: int | None = None,
    composite: bool = False,
) -> Artifact:
    """A file from `pixels` [height, width, 4], marked as AI-generated. The prompt is left out.

    `quality` is for JPEG and WebP. With `composite`, the mark says that only a part was generated.
    """
    quality = quality or _USUAL_QUALITY
    xmp = _XMP.format(
        source=AI_EDITED if composite else AI_GENERATED, model=escape(model), seed=seed
    ).encode()
    if output_format == "png":
        text = {
            "Software": "inkmill",
            "Comment": f"AI-{'edited' if composite else 'generated'} by {model}, seed {seed}",
        }
        data = encode_png(pixels, xmp=xmp, text=text)
    elif output_format == "webp":
        data = _save(Image.fromarray(pixels), "WEBP", quality=quality, method=2, xmp=xmp)
    else:
        data = _save(on_white(Image.fromarray(pixels)), "JPEG", quality=quality, subsampling="4:4:4", xmp=xmp)
    height, width, _ = pixels.shape
    extension = "jpg" if output_format == "jpeg" else output_format
    return Artifact(data, f"image/{output_format}", extension, width, height, seed)


def write_preview(pixels: NDArray[np.uint8], seed: int) -> Artifact:
    """A WebP of a few kilobytes, at most 256 pixels a side, from `pixels` [height, width, 4]."""
    image = Image.fromarray(pixels)
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE), Image.Resampling.BOX)
    data = _save(image, "WEBP", quality=70, alpha_quality=70, method=0)
    return Artifact(data, "image/webp", "webp", image.width, image.height, seed)


def cropped(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The middle of a picture that was drawn on the next larger grid. Any other size is scaled first."""
    spare_width = image.width - size[0]
    spare_height = image.height - size[1]
    if not (0 <= spare_width < REFERENCE_MULTIPLE and 0 <= spare_height < REFERENCE_MULTIPLE):
        return ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    left = spare_width // 2
    top = spare_height // 2
    return image.crop((left, top, left + size[0], top + size[1]))


def resized(pixels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """RGBA `pixels` at another size. A job waits for this, so threads share it, in fixed strips."""
    image = Image.fromarray(pixels)
    if image.size == size:
        return pixels
    width, height = size
    premultiplied = image.convert("RGBa")  # Otherwise the colour under clear pixels would bleed.
    result = np.empty((height, width, 4), np.uint8)

    def fill(top: int) -> None:
        bottom = min(height, top + _STRIP_ROWS)
        source = (0, top * image.height / height, image.width, bottom * image.height / height)
        strip = premultiplied.resize((width, bottom - top), Image.Resampling.LANCZOS, source)
        result[top:bottom] = np.asarray(strip.convert("RGBA"))

    list(_SCALERS.map(fill, range(0, height, _STRIP_ROWS)))
    return result


def on_white(image: Image.Image) -> Image.Image:
    """An RGBA picture as RGB. Dropping alpha instead would show whatever colour lies under clear pixels."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _save(image: Image.Image, file_format: str, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
