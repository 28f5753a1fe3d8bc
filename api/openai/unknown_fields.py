"""Refuses a field that the model lacks, unless the result is known to be the same without it."""

from collections.abc import Collection, Mapping

from pydantic import JsonValue

from inkmill.api.openai.forms import Fields
from inkmill.infra.errors import BadRequest
from inkmill.pipeline.validation import likely_fields, shown

# How another host schedules, delivers, stores or screens a request. Here the operator decides those.
_ABOUT_THE_HOST = {
    *("go_fast", "acceleration", "sync_mode", "partial_images", "vae_use_slicing", "vae_use_tiling"),
    *("store", "service_tier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("moderation", "disable_safety_checker", "enable_safety_checker"),
    *("safety_tolerance", "safety_filter_level"),
}
# A model may always answer without a tool, unless `tool_choice` forbids that.
_OFFERS = {"tools", "functions", "parallel_tool_calls"}
# Chat front ends send these with every message, and a picture has no words for them to shape.
_ABOUT_WORDS = {
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
    *("stop", "max_tokens", "max_completion_tokens", "reasoning_effort", "verbosity"),
}
# These qualify another field, and mean nothing without it.
_QUALIFIES = {
    "strength": "images",
    "prompt_strength": "images",
    "lora_scale": "loras",
    "extra_lora_scale": "loras",
}
# The values that ask for no more than a job does anyway.
_NEUTRAL: Mapping[str, tuple[JsonValue, ...]] = {
    "quality": ("low", "medium", "high", "xhigh", "max", "standard", "hd"),  # Every job gets full effort.
    "input_fidelity": ("low", "high"),
    "style": ("vivid", "natural"),  # The first is OpenAI's default, and the second leaves the prompt alone.
    "megapixels": ("1", 1),
    "enhance_prompt": (False,),
    "enable_prompt_expansion": (False,),
    "prompt_upsampling": (False,),
    "n": (1,),
    "speed": (1,),
    "temperature": (0, 1),  # A model with no such field writes greedily, and 1 is OpenAI's default.
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
}
# Our own way to the same end, where it takes another kind of value.
_INSTEAD = {
    "lora_weights": "loras",
    "extra_lora": "loras",
    "lora": "loras",
    "megapixels": "resolution",
    "enhance_prompt": "rewrite",
    "enable_prompt_expansion": "rewrite",
    "prompt_upsampling": "rewrite",
}


def check_unknown(fields: Fields, declared: Collection[str], kind: str) -> list[str]:
    """Return a warning for each harmless field that is not `declared`. Raises BadRequest for any other."""
    warnings = []
    for name, value in fields.items():
        if name in declared or value in ("", [], {}):
            continue
        if not _is_harmless(name, fields, kind):
            raise _refusal(name, value, declared)
        warnings.append(f"{shown(name)} was ignored: this model has no such field.")
    return warnings


def _is_harmless(name: str, fields: Fields, kind: str) -> bool:
    return (
        name in _ABOUT_THE_HOST
        or name in _OFFERS
        or (name in _ABOUT_WORDS and kind == "image")
        or (name in _QUALIFIES and not fields.get(_QUALIFIES[name]))
        or fields[name] in _NEUTRAL.get(name, ())
    )


def _refusal(name: str, value: JsonValue, declared: Collection[str]) -> BadRequest:
    param = shown(name[:60])[1:-1]
    close = likely_fields(_INSTEAD.get(name, name[:60]), declared)
    cure = f"Did you mean {close[0]}?" if close else "Leave it out."
    message = (
        f"{param} is {shown(value)}, but this model has no such field, so the result would not follow it. "
        f"{cure} The fields are {', '.join(declared)}."
    )
    return BadRequest(message, param=param, code="unknown_field")
