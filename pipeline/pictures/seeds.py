"""Keeps an edit from starting at the noise that made its reference, which would return a haloed copy."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

from inkmill.pipeline.pictures.fields import ImageRequest

Request = TypeVar("Request", bound=ImageRequest)


def with_reference_seeds(request: Request, known: Sequence[int | None]) -> Request:
    """Record which of the job's seeds are among the `known` seeds of its references."""
    if request.reference_seeds is not None or request.seed is None:
        return request
    repeated = [seed for seed in range(request.seed, request.seed + request.n) if seed in known]
    return request.model_copy(update={"reference_seeds": repeated or None})


def noise_seed(request: ImageRequest, seed: int, files: Sequence[bytes]) -> int:
    """The seed of one output's noise. It follows from the files, so each edit of a chain has its own."""
    if seed not in (request.reference_seeds or ()):
        return seed
    digest = hashlib.sha256(str(seed).encode())
    for data in files[: len(request.images)]:
        digest.update(data)
    return int.from_bytes(digest.digest()[:4])
