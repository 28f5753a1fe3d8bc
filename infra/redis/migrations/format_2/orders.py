"""Writes format 1's defaults into each job's input, so that it makes the same output under today's."""

import json
from typing import Any

from inkmill.infra.errors import Misconfigured
from inkmill.infra.redis.migrations.step import Context, ModelFacts

Input = dict[str, Any]

# A job does not name its family. But a planned one has all its family's fields, which tell it.
_PICTURE = {"prompt", "images", "width", "height", "n", "seed", "num_inference_steps", "output_format"}
_GUIDED = _PICTURE | {"negative_prompt", "true_cfg_scale"}
_NATIVE_DEFAULTS = {"mask_mode": "auto", "sigmas": None, "terminal_shift": True, "steps_computed": None}
_SPEECH_DEFAULTS = dict.fromkeys(["temperature", "top_k", "repetition_penalty"])
_NATIVE_NEEDS = {
    *("any_guidance", "aspect_ratio", "background", "history", "loras", "mask", "max_tokens", "output"),
    *("resolution", "rewrite", "step_cache", "system_prompt", *_NATIVE_DEFAULTS),
}
_BUILT_IN = _GUIDED | _NATIVE_NEEDS | {"size", "guidance_scale", "exact_size", "output_quality"}
_SPEECH = {"voice", "task_type", "x_vector_only_mode"}


def rewrite_job(context: Context, job_id: str, model: str, status: str, needs: str, data: str) -> Input:
    """What `move_jobs.lua` needs to know of one job. `data` has its order, in RQ's form of a call."""
    order = json.loads(data)[3]
    given: Input = order["input"]
    native_needs: set[str] = set()
    if order.get("sources"):
        _pin_unplanned(context, order, job_id, model, is_waiting=status == "queued")
    elif given.keys() >= _PICTURE:
        if _GUIDED <= given.keys() <= _BUILT_IN and "guidance_scale" not in given:
            native_needs = _NATIVE_NEEDS
        _pin_planned_picture(context, given, order.get("files", []))
    elif given.keys() >= _SPEECH:
        native_needs = set(_SPEECH_DEFAULTS)
        order["input"] = _SPEECH_DEFAULTS | given
    return {
        "id": job_id,
        "data": data,
        "order": json.dumps(order, ensure_ascii=False, separators=(",", ":")),
        "native_only": not native_needs.isdisjoint(needs.split("+")),
    }


def _pin_planned_picture(context: Context, given: Input, files: list[str]) -> None:
    is_native = "resolution" in given and "step_cache" in given and "background" in given
    if is_native or _GUIDED <= given.keys() <= _BUILT_IN:
        _pin_unguided(given, given, given["true_cfg_scale"])
    if is_native:
        given |= _NATIVE_DEFAULTS | given
    if "bot_task" in given and given.get("output") == "text":
        given["temperature"] = 0.0
    given.setdefault("exact_size", False)
    given.setdefault("output_quality", None)
    if given["images"]:
        given["reference_seeds"] = []
    if given.get("mask") and given.keys() >= _GUIDED and given.get("mask_mode", "auto") == "auto":
        # Format 1 recorded only a reading that differed from this one.
        mask = context.store.get(files[-1])
        if mask:
            given["mask_mode"] = "clear" if context.models.has_clear_pixels(mask) else "white"


def _pin_unguided(given: Input, effective: Input, scale: float | str | None) -> None:
    """Guidance used to need a negative prompt. An empty one counted."""
    if effective.get("negative_prompt") is None and scale is not None and float(scale) > 1:
        given["true_cfg_scale"] = 1.0


def _pin_unplanned(context: Context, order: Input, job_id: str, model: str, *, is_waiting: bool) -> None:
    """A job that waited for another's output has only the fields that its caller gave."""
    facts = context.models.facts(model)
    if facts is None and is_waiting:
        raise Misconfigured(
            f"The job {job_id} waits for the model {model}, whose defaults must be known. "
            f"Run `inkmill migrate` again with --more-models {model}=FAMILY:MODEL."
        )
    if facts is None:
        order.setdefault("warnings", []).append("Its model is gone, so a retry would get today's defaults.")
    elif "exact_size" in facts.fields:
        _pin_unplanned_picture(context, order["input"], facts)


def _pin_unplanned_picture(context: Context, given: Input, facts: ModelFacts) -> None:
    effective: Input = {name: value for name, value in given.items() if value is not None}
    for lora in given.get("loras") or []:
        if float(lora.get("scale") if lora.get("scale") is not None else 1):
            effective = {**context.models.lora_defaults(lora["name"]), **effective}

    is_sized = effective.keys() & {"size", "width", "height", "aspect_ratio"}
    if "exact_size" not in effective or not is_sized:  # With no size, it had no effect.
        given["exact_size"] = False
    given["reference_seeds"] = []
    if facts.family == "openai-image":
        _pin_unguided(given, effective, effective.get("true_cfg_scale"))
    if facts.family == "hunyuan-image-3.0" and effective.get("output") == "text":
        given["temperature"] = 0.0
    elif facts.family == "hunyuan-image-3.0":
        given["guidance_scale"] = effective.get("guidance_scale", 5.0)
    has_steps = {*effective, *facts.defaults} & {"num_inference_steps", "steps", "sigmas"}
    if facts.family == "qwen-image-edit" and not has_steps:
        given["num_inference_steps"] = 50
    if "step_cache" not in facts.fields:
        return

    if "mask" in effective and effective.get("mask_mode", "auto") == "auto":
        given["mask_mode"] = "prefer_clear"
    if "negative_prompt" not in effective:
        given["true_cfg_scale"] = 1.0
    elif "true_cfg_scale" not in effective:
        given["true_cfg_scale"] = facts.defaults.get("true_cfg_scale", 4.0)
