"""Understands a LoRA file from its header, as PEFT, DiffSynth, ComfyUI, kohya and LyCORIS each write it.

No torch here, so that the API can refuse a file at the POST.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, FiniteFloat, ValidationError

from inkmill.pipeline.weights.headers import Header
from inkmill.pipeline.weights.layouts import Layout

_KEY = re.compile(
    r"(?P<layer>.+?)\.(?:lora(?:_linear_layer)?[_.](?P<factor>A|B|down|up)(?:\.[^.]+)?(?:\.weight)?|alpha)"
)
_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}
# Tools put these before a layer's name, with dots or with underscores.
_PREFIX = re.compile(
    r"^(?:(?:base_model|diffusion_model|model|module|pipe.dit|lora|lycoris|unet|transformer(?!_blocks))[._])+"
)
# None of these is a product of two thin matrices on a layer of the transformer, as a LoRA is.
_OTHER_KINDS = {
    r"\.lokr_": "a LoKr adapter",
    r"\.hada_": "a LoHa adapter",
    r"\.dora_scale|\.lora_magnitude_vector|\.magnitude$": "a DoRA adapter",
    r"\.b?oft_": "an OFT adapter",
    r"\.lora_mid\.": "a Tucker-decomposed LoCon adapter",
    r"\.[ab][12]\.weight$": "a GLoRA adapter",
    r"\.ia3_l|\.on_input$": "an IA3 adapter",
    r"\.diff(_b)?$|\.lora_(B|up)\.(.+\.)?bias$": "an adapter with differences of whole weights or biases",
    r"^(lora_te\d?_|text_encoders?(_\d)?\.)": "an adapter of the text encoder",
}
# PEFT's ways to begin training that also change the model's own weights, which the file does not hold.
_CHANGED_BASES = {"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA"}
_HEADER_ALPHAS = ("lora_alpha", "alpha", "network_alpha")
# kohya's tools record the alpha of training. When they convert a file to PEFT's names, they multiply the
# alpha into its weights, and copy the header unchanged.
_TRAINING_ALPHA = "ss_network_alpha"
_PEFT_FACTOR = re.compile(r"\.lora_[AB]\.")


class Target(NamedTuple):
    """Where a layer's columns lie in one of the transformer's matrices."""

    matrix: str
    inner: int
    columns: range


@dataclass(frozen=True)
class AdaptedLayer:
    """One layer's update, by the keys of its tensors."""

    target: Target
    down: str
    up: str
    alpha: str | None  # It is None if the file has no tensor for this layer's alpha.
    usual_alpha: float  # The alpha to use when there is no such tensor.
    divisor: float  # Alpha is divided by the rank, or for rsLoRA by the rank's square root.


class _PeftSettings(BaseModel):
    """The part of PEFT's configuration that decides how an adapter is applied."""

    lora_alpha: FiniteFloat | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    use_rslora: bool | None = False
    init_lora_weights: bool | str | None = None

    def alpha(self, layer: str) -> float | None:
        """A pattern may name the layer as the file does, or without the prefix that saving added."""
        names = (layer.replace("_orig_mod.", ""), _bare(layer))
        for pattern, alpha in (self.alpha_pattern or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                return alpha
        return self.lora_alpha


def layer_targets(layouts: Mapping[str, Layout]) -> dict[str, Target]:
    """Every layer that may be adapted, by its name with underscores for dots, as kohya writes it."""
    targets = {}
    for matrix, layout in layouts.items():
        start = 0
        for layer, columns in layout.parts.items():
            targets[_flat(layer)] = Target(matrix, layout.inner, range(start, start + columns))
            start += columns
        for alias in layout.aliases:
            targets[_flat(alias)] = Target(matrix, layout.inner, range(start))
    return targets


def adapted_layers(
    header: Header, peft_config: bytes | None, targets: Mapping[str, Target]
) -> list[AdaptedLayer]:
    """List the layers that a file adapts. Raises ValueError with the reason if it cannot be applied."""
    if not header.tensors:
        raise ValueError("it holds no tensors")
    for pattern, kind in _OTHER_KINDS.items():
        if found := next(filter(re.compile(pattern).search, header.tensors), None):
            raise ValueError(
                f"it is {kind} (it has {found}), and only plain LoRA on the transformer is applied"
            )
    roles: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(header.tensors):
        match = _KEY.fullmatch(key)
        if not match or _flat(match["layer"]) not in targets:
            raise ValueError(f"its key {key} matches no layer of this model's transformer")
        if roles[match["layer"]].setdefault(_ROLES[match["factor"]], key) != key:
            raise ValueError(f"it holds several adapters for {match['layer']}")
    settings = _settings(header, peft_config)
    method = str(settings.init_lora_weights).lower().partition("_")[0]
    if method in _CHANGED_BASES:
        raise ValueError(f"it was trained with {_CHANGED_BASES[method]}, and not converted to a plain LoRA")
    return [_layer(name, keys, header, settings, targets[_flat(name)]) for name, keys in roles.items()]


def _layer(
    name: str, keys: Mapping[str, str], header: Header, settings: _PeftSettings, target: Target
) -> AdaptedLayer:
    if "down" not in keys or "up" not in keys:
        raise ValueError(f"{name} has only one of its two factors")
    down = list(header.tensors[keys["down"]].shape)
    up = list(header.tensors[keys["up"]].shape)
    rank = max([1, *down[:1]])
    wanted = ([rank, target.inner], [len(target.columns), rank])
    if (down, up) != wanted:
        raise ValueError(f"{name} has factors of shapes {(down, up)}, where this model needs {wanted}")
    try:
        alpha = settings.alpha(name)
    except re.error as error:
        raise ValueError(f"its alpha_pattern is not a regular expression: {error}") from None
    divisor = math.sqrt(rank) if settings.use_rslora and "alpha" not in keys else rank
    usual_alpha = divisor if alpha is None else alpha
    return AdaptedLayer(target, keys["down"], keys["up"], keys.get("alpha"), usual_alpha, divisor)


def _bare(layer: str) -> str:
    """A layer's name without any tool's prefix, and without the `_orig_mod` that torch.compile adds."""
    return _PREFIX.sub("", re.sub(r"_orig_mod[._]", "", layer))


def _flat(layer: str) -> str:
    return _bare(layer).replace(".", "_")


def _settings(header: Header, peft_config: bytes | None) -> _PeftSettings:
    """Look for an alpha in diffusers' record in the header, then in PEFT's file, then in a plain key."""
    metadata = header.metadata
    keys = list(_HEADER_ALPHAS)
    if not any(map(_PEFT_FACTOR.search, header.tensors)):
        keys.append(_TRAINING_ALPHA)
    try:
        recorded = json.loads(metadata.get("lora_adapter_metadata", "{}"))
        sources = [
            {key.removeprefix("transformer."): value for key, value in recorded.items()},
            json.loads(peft_config or "{}"),
            # kohya writes the word None for a setting that was left out.
            *({"lora_alpha": metadata[key]} for key in keys if metadata.get(key, "None") != "None"),
        ]
        for source in sources:
            settings = _PeftSettings.model_validate(source)
            if settings.lora_alpha is not None:
                return settings
    except (ValidationError, ValueError, AttributeError):
        raise ValueError("the alpha in its header or its adapter_config.json cannot be read") from None
    return _PeftSettings()
