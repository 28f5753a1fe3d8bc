"""Keeps what `inkmill calibrate` finds, and gives it only to jobs on the same weights. No torch here.

The API chooses a job's steps, but may have no weights. So each worker notes in the store which it has loaded.
Where the API can see the weights itself, it believes what it sees.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, Protocol

from pydantic import BaseModel, ValidationError

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.diffusion.fields import Request
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.lora.library import AnnotatedLoras
from inkmill.pipeline.weights.identity import loaded_weights, visible_weights

log = logging.getLogger(__name__)

_JSON = "application/json"


class Store(Protocol):
    """The service's store is one."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes, content_type: str) -> None: ...


class Calibration(BaseModel):
    """The best steps for one set of weights and one kind of job."""

    format: Literal[1] = 1
    steps: dict[int, list[int]]  # by their count
    made_with: dict[str, str] | None = None  # a digest for each part of the model, and for each LoRA


class Calibrations:
    """Every method may block. `options` name the single files that this process was told of."""

    def __init__(self, store: Store, loras: LoraStore | None, options: EngineOptions) -> None:
        self._store = store
        self._loras = loras
        self._options = options
        self._lora_digest = lru_cache(maxsize=256)(self._hash_lora)

    def steps(self, checkpoint: Checkpoint, request: Request) -> Mapping[int, list[int]]:
        """The best steps of each count, if this kind of job has been calibrated on the present weights."""
        key = _calibration_key(checkpoint, request)
        stored = self._store.get(key)
        if stored is None:
            return {}
        try:
            calibration = Calibration.model_validate_json(stored)
        except ValidationError:
            log.warning("A calibration cannot be read. Run `inkmill calibrate` again.", extra={"key": key})
            return {}
        noted = json.loads(self._store.get(_weights_key(checkpoint)) or "{}")
        present = noted | visible_weights(checkpoint, self._options) | self._lora_digests(request)
        if calibration.made_with not in (None, present):
            return {}
        return calibration.steps

    def save(self, checkpoint: Checkpoint, request: Request, calibration: Calibration) -> str:
        """Keep a calibration of the weights that this process loaded, and return its key."""
        made_with = loaded_weights(checkpoint, self._options) | self._lora_digests(request)
        calibration = calibration.model_copy(update={"made_with": made_with})
        key = _calibration_key(checkpoint, request)
        self._store.put(key, calibration.model_dump_json().encode(), _JSON)
        return key

    def note_loaded(self, checkpoint: Checkpoint) -> None:
        weights = loaded_weights(checkpoint, self._options)
        self._store.put(_weights_key(checkpoint), json.dumps(weights).encode(), _JSON)

    def _lora_digests(self, request: Request) -> dict[str, str]:
        versions = self._loras.versions() if self._loras else {}
        return {f"lora:{name}": self._lora_digest(name, versions.get(name)) for name in _lora_names(request)}

    def _hash_lora(self, name: str, _version: float | None) -> str:
        """`_version` is there for the cache's key."""
        assert self._loras
        digest = hashlib.sha256(self._loras.read(name) or b"")
        if isinstance(self._loras, AnnotatedLoras):
            digest.update(self._loras.peft_config(name) or b"")
        return digest.hexdigest()


def _lora_names(request: Request) -> list[str]:
    return sorted(lora.name for lora in request.loras if lora.scale)


def _calibration_key(checkpoint: Checkpoint, request: Request) -> str:
    """Jobs share a calibration if they agree in all that shapes the path from noise to picture."""
    kind: dict[str, object] = {
        "model": checkpoint.source,
        "schedule": [request.num_inference_steps, request.sigmas, request.terminal_shift],
        "guided": request.guided,
        "edit": bool(request.images),
        "loras": _lora_names(request),
    }
    if request.shift is not None:
        kind["shift"] = request.shift
    return f"calibrations/{_digest(kind)}.json"


def _weights_key(checkpoint: Checkpoint) -> str:
    return f"calibrations/weights/{_digest(checkpoint.source)}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
