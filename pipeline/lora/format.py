"""Understands a LoRA file from its header, as PEFT, DiffSynth, ComfyUI, kohya and LyCORIS each write it.

No torch here, so that the API can refuse a file at the POST.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from pydantic import BaseModel, FiniteFloat, ValidationError

from inkmill.pipeline.weights.headers import Header
from inkmill.pipeline.weights.layouts import Layout

_KEY = re.compile(
    r"(?P<layer>.+?)\.(?:lora(?:_linear_layer)?[_.](?P<factor>A|B|down|up)(?:\.[^.]+)?(?:\.weight)?"
    r"|(?P<role>alpha|lokr_w[12](?:_[ab])?|hada_w[12]_[ab]))"
)
_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up"}
# Tools put these before a layer's name, with dots or with underscores.
_PREFIX = re.compile(
    r"^(?:(?:base_model|diffusion_model|model|module|pipe.dit|lora|lycoris|unet|transformer(?!_blocks))[._])+"
)
# None of these only adds to the weights of the transformer's linear layers.
_OTHER_KINDS = {
    r"\.(lokr|hada)_t[12]": "a Tucker-decomposed LoKr or LoHa adapter",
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
_LAYER_NAME = re.compile(r"[\w.^]{1,200}")
_MOST_PATTERNS = 256
MOST_THIN_RANK = 256  # On every layer of Qwen-Image, this already takes gigabytes.


class Target(NamedTuple):
    """Where a layer's columns lie in one of the transformer's matrices."""

    matrix: str
    inner: int
    columns: range


@dataclass(frozen=True)
class AdaptedLayer:
    """One layer's update, by the keys of its tensors."""

    target: Target
    first: Sequence[str]  # These three are as in a `Term`.
    second: Sequence[str]
    is_kronecker: bool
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
                f"it is {kind} (it has {found}), and only LoRA, LoKr and LoHa on the transformer are applied"
            )
    roles: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(header.tensors):
        match = _KEY.fullmatch(key)
        if not match or _flat(match["layer"]) not in targets:
            raise ValueError(f"its key {key} matches no layer of this model's transformer")
        if roles[match["layer"]].setdefault(match["role"] or _ROLES[match["factor"]], key) != key:
            raise ValueError(f"it holds several adapters for {match['layer']}")
    settings = _settings(header, peft_config)
    method = str(settings.init_lora_weights).lower().partition("_")[0]
    if method in _CHANGED_BASES:
        raise ValueError(f"it was trained with {_CHANGED_BASES[method]}, and not converted to a plain LoRA")
    layers = []
    for name, keys in roles.items():
        if keys.keys() <= {"up", "down", "alpha"}:
            layers.append(_layer(name, keys, header, settings, targets[_flat(name)]))
        else:
            layers.append(_two_sided_layer(name, keys, header, _peft_gain(peft_config), targets[_flat(name)]))
    return layers


def is_thin(layer: AdaptedLayer, header: Header) -> bool:
    """Whether it runs as a plain LoRA. If not, its layer takes a second product of its own size."""
    if not layer.second:
        return True
    first, second = (header.tensors[side[0]].shape[1] for side in (layer.first, layer.second))
    return first * second <= MOST_THIN_RANK


def refuse_patterns(header: Header) -> None:
    """A caller's file may name layers but not match them, since a regular expression can run for ever."""
    patterns = _settings(header, None).alpha_pattern or {}
    if len(patterns) > _MOST_PATTERNS or not all(_LAYER_NAME.fullmatch(pattern) for pattern in patterns):
        raise ValueError(f"its alpha_pattern may hold only the plain names of up to {_MOST_PATTERNS} layers")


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
    return AdaptedLayer(
        target, [keys["up"], keys["down"]], [], False, keys.get("alpha"), usual_alpha, divisor
    )


def _two_sided_layer(
    name: str, keys: Mapping[str, str], header: Header, gain: float, target: Target
) -> AdaptedLayer:
    """LoKr or LoHa. As in LyCORIS, alpha counts only where a side is the product of two matrices."""
    is_kronecker = any(role.startswith("lokr") for role in keys)
    sides = []
    shapes = []
    rank = 0
    for side in ("lokr_w1", "lokr_w2") if is_kronecker else ("hada_w1", "hada_w2"):
        roles = [side] if side in keys else [f"{side}_a", f"{side}_b"]
        if not all(role in keys for role in roles):
            raise ValueError(f"{name} lacks all or a part of its factor {side}")
        sides.append([keys[role] for role in roles])
        found = [header.tensors[key].shape for key in sides[-1]]
        are_matrices = all(len(shape) == 2 and min(shape) for shape in found)
        if not are_matrices or any(left[1] != right[0] for left, right in pairwise(found)):
            raise ValueError(f"{name} has a {side} of shapes {found}, which make no matrix")
        shapes.append((found[0][0], found[-1][1]))
        if len(found) == 2:
            rank = found[0][1]
    first, second = sides
    if len(first) + len(second) < len(keys.keys() - {"alpha"}):
        raise ValueError(f"it holds several adapters for {name}")
    made = {tuple(map(math.prod, zip(*shapes, strict=True)))} if is_kronecker else set(shapes)
    if made != {wanted := (len(target.columns), target.inner)}:
        raise ValueError(f"{name} has factors of shapes {shapes}, where this model's layer is {wanted}")
    alpha = keys.get("alpha") if rank else None
    return AdaptedLayer(target, first, second, is_kronecker, alpha, gain * (rank or 1), rank or 1)


def _peft_gain(peft_config: bytes | None) -> float:
    """PEFT keeps the alpha and the rank of a LoKr or LoHa in its configuration alone."""
    try:
        config = json.loads(peft_config or "{}")
        if config.get("peft_type") not in ("LOKR", "LOHA"):
            return 1
        if config.get("alpha_pattern") or config.get("rank_pattern"):
            raise ValueError("it is PEFT's LoKr or LoHa with an alpha_pattern or a rank_pattern")
        return float(config["alpha"] / config["r"])
    except (KeyError, TypeError, AttributeError, ZeroDivisionError):
        raise ValueError("the alpha in its adapter_config.json cannot be read") from None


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
