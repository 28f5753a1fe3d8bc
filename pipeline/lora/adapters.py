"""Loads the LoRA files that a job names, and combines them into one adapter."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import LoraStore
from inkmill.pipeline.kernels.operands import Adapter, FullUpdate, Operand, Term, Update
from inkmill.pipeline.lora.fields import Lora
from inkmill.pipeline.lora.format import adapted_layers, layer_targets
from inkmill.pipeline.lora.library import AnnotatedLoras, unusable
from inkmill.pipeline.lora.thin import thin_factors
from inkmill.pipeline.weights.headers import parse_header
from inkmill.pipeline.weights.layouts import Layout

RANK_STEP = 64  # what the tensor cores take at a time


class Loaded(NamedTuple):
    adapter: Adapter | None  # on the host
    digests: Mapping[str, str]  # the SHA-256 of each file, by the LoRA's name


class Adapters:
    """Turns a job's list of LoRAs into an update for each matrix, and keeps the latest few."""

    def __init__(self, layouts: Mapping[str, Layout], dtype: torch.dtype, store: LoraStore | None) -> None:
        self._layouts = layouts
        self._dtype = dtype
        self._store = store
        self._targets = layer_targets(layouts)
        self._combined = lru_cache(maxsize=4)(self._combine)

    def read(self, loras: Sequence[Lora]) -> Loaded:
        """The job's LoRAs as one adapter, and the digest of each file. Raises InputError."""
        if not any(lora.scale for lora in loras):
            return Loaded(None, {})
        versions = self._store.versions() if self._store else {}
        return self._combined(tuple((lora, versions.get(lora.name)) for lora in loras))

    def _combine(self, chosen: tuple[tuple[Lora, float | None], ...]) -> Loaded:
        identity = hashlib.sha256()
        digests = {}
        terms = defaultdict(list)
        for index, (lora, _) in enumerate(chosen):
            param = f"input.loras[{index}].name"
            if not self._store or (data := self._store.read(lora.name)) is None:
                message = f"{param} is {lora.name}, which was deleted, or which this worker's --loras lacks."
                raise InputError(message, param=param)
            peft_config = None
            if isinstance(self._store, AnnotatedLoras):
                peft_config = self._store.peft_config(lora.name)
            digests[lora.name] = hashlib.sha256(data).hexdigest()
            identity.update(repr((digests[lora.name], peft_config, lora.scale)).encode())
            try:
                for matrix, term in self._terms(data, peft_config, lora.scale):
                    terms[matrix].append(term)
            except (ValueError, SafetensorError) as error:
                raise unusable(param, lora.name, error) from None
        updates = {matrix: self._stack(matrix, parts) for matrix, parts in terms.items()}
        return Loaded(Adapter(identity.digest(), updates), digests)

    def _terms(self, data: bytes, peft_config: bytes | None, scale: float) -> Iterator[tuple[str, Term]]:
        header = parse_header(lambda count: data[:count])
        if len(data) < header.file_bytes:
            raise ValueError(f"it was cut short, and should have {header.file_bytes:,} bytes")
        layers = adapted_layers(header, peft_config, self._targets)
        tensors = {key: tensor.float() for key, tensor in load(data).items()}
        for key, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{key} holds a NaN or an infinity, as when a training run has diverged")
        for layer in layers:
            alpha = float(tensors[layer.alpha].sum()) if layer.alpha else layer.usual_alpha
            strength = scale * (alpha / layer.divisor)
            first, second = ([tensors[key] for key in side] for side in (layer.first, layer.second))
            first[0] = first[0] * strength
            yield layer.target.matrix, Term(layer.target.columns, first, second, layer.is_kronecker)

    def _stack(self, matrix: str, terms: Sequence[Term]) -> Update | FullUpdate:
        """Put the terms side by side along the rank, so that each reaches only its own columns."""
        layout = self._layouts[matrix]
        width = sum(layout.parts.values())
        pairs = [pair for term in terms if (pair := thin_factors(term))]
        if len(pairs) < len(terms):
            return FullUpdate((width, layout.inner), [self._in_dtype(term) for term in terms])
        rank = math.ceil(sum(len(own_down) for _, own_down in pairs) / RANK_STEP) * RANK_STEP
        down = torch.zeros(rank, layout.inner, dtype=self._dtype)
        up = torch.zeros(width, rank, dtype=self._dtype)
        start = 0
        for term, (own_up, own_down) in zip(terms, pairs, strict=True):
            stop = start + len(own_down)
            down[start:stop] = own_down
            up[term.columns.start : term.columns.stop, start:stop] = own_up
            start = stop
        return Update(Operand(down), up)

    def _in_dtype(self, term: Term) -> Term:
        first, second = ([factor.to(self._dtype) for factor in side] for side in (term.first, term.second))
        return term._replace(first=first, second=second)
