"""Compares ways to encode a 1024x1024 RGBA PNG: `python -m benchmarks.png [PHOTO...]`.

It exits with 1 if the service's encoder takes more than half of the 100 ms from last step to stored file.
"""

import argparse
import io
import time
import zlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from zlib_ng import zlib_ng

from inkmill.pipeline.pictures.write import write_picture, write_preview

Pixels = NDArray[np.uint8]
SIDE = 1024
BUDGET_MS = 50
CHOSEN = "inkmill's PNG, whole"


def pictures(photos: list[Path]) -> dict[str, Pixels]:
    random = np.random.default_rng(0)
    # A photograph's spectrum falls as 1/f, and its sensor adds a little grain.
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(SIDE), np.fft.fftfreq(SIDE))) + 1 / SIDE
    field = np.fft.irfft2(np.fft.rfft2(random.normal(size=(3, SIDE, SIDE))) / frequency**1.5)
    smooth = 128 + 50 * (field - field.mean()) / field.std() + random.normal(size=field.shape)
    flat = np.kron(random.integers(0, 256, (3, 8, 8)), np.ones((SIDE // 8, SIDE // 8)))
    planes = {"photo-like": smooth, "noise": random.integers(0, 256, field.shape), "flat": flat}
    images = {
        name: Image.fromarray(values.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))
        for name, values in planes.items()
    }
    images |= {path.name: Image.open(path).resize((SIDE, SIDE), Image.Resampling.LANCZOS) for path in photos}
    return {name: np.asarray(image.convert("RGBA")) for name, image in images.items()}


def pillow(pixels: Pixels, level: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=level)
    return file.getvalue()


def filtered(pixels: Pixels, compress: Callable[[bytes, int], bytes], level: int) -> bytes:
    differences = np.diff(pixels.reshape(len(pixels), -1), axis=0, prepend=np.uint8(0))
    return compress(np.insert(differences, 0, 2, axis=1).tobytes(), level)  # 2 is the filter "up".


def with_strategy(lines: bytes, strategy: int) -> bytes:
    deflater = zlib_ng.compressobj(1, strategy=strategy)
    return deflater.compress(lines) + deflater.flush()


def encoders() -> dict[str, Callable[[Pixels], bytes]]:
    deflaters: list[tuple[str, Callable[[bytes, int], bytes], int]] = [
        ("zlib 1", zlib.compress, 1),
        ("zlib-ng 1", zlib_ng.compress, 1),
        ("zlib-ng 2", zlib_ng.compress, 2),
        ("zlib-ng run-length", with_strategy, zlib_ng.Z_RLE),
        ("zlib-ng Huffman only", with_strategy, zlib_ng.Z_HUFFMAN_ONLY),
    ]
    if find_spec("isal"):
        deflaters += [(f"ISA-L {n}", import_module("isal.isal_zlib").compress, n) for n in (1, 2)]
    return {
        **{f"Pillow {level}": partial(pillow, level=level) for level in (6, 1, 0)},
        **{f"Up filter, {name}": partial(filtered, compress=run, level=n) for name, run, n in deflaters},
        CHOSEN: lambda pixels: write_picture(pixels, "png", model="m", seed=0).data,
        "inkmill's WebP": lambda pixels: write_picture(pixels, "webp", model="m", seed=0).data,
        "inkmill's JPEG": lambda pixels: write_picture(pixels, "jpeg", model="m", seed=0).data,
        "inkmill's preview, of 64x64": lambda pixels: write_preview(pixels[::16, ::16].copy(), 0).data,
    }


def measure(encode: Callable[[Pixels], bytes], pixels: Pixels) -> tuple[float, int]:
    """The median CPU milliseconds of five runs, summed over all threads, and the size."""
    times = []
    for _ in range(5):
        start = time.process_time()
        data = encode(pixels)
        times.append(1000 * (time.process_time() - start))
    return float(np.median(times)), len(data)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path)
    samples = pictures(parser.parse_args().photos)
    print(f"| encoder | {' | '.join(samples)} |\n|{' --- |' * (len(samples) + 1)}")
    results = {}
    for name, encode in encoders().items():
        results[name] = [measure(encode, pixels) for pixels in samples.values()]
        cells = (f"{ms:.1f} ms, {size / 1000:,.0f} kB" for ms, size in results[name])
        print(f"| {name} | {' | '.join(cells)} |")
    return int(max(ms for ms, _ in results[CHOSEN]) > BUDGET_MS)


if __name__ == "__main__":
    raise SystemExit(main())
