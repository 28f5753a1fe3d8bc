"""Has a model plan a job, without holding up other requests."""

import asyncio
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, JsonValue

from inkmill.infra.queue.job import Source
from inkmill.infra.settings import Settings
from inkmill.pipeline.family import Attachment, Link, Model, Plan

_SMALL_INPUT_BYTES = 4096  # Planning so small an input is quicker than handing it to a thread.
_DECODES = 3  # how many run at once; each may hold a picture of the largest size


class Planner:
    def __init__(self, settings: Settings) -> None:
        self._reads_loras = bool(settings.loras)
        self._decoding = asyncio.Semaphore(_DECODES)

    async def plan(self, model: Model, parsed: BaseModel, attachments: Sequence[Attachment]) -> Plan:
        blocks = attachments or self._reads_loras
        if not blocks and len(parsed.model_dump_json()) <= _SMALL_INPUT_BYTES:
            return model.plan(parsed, attachments)
        async with self._decoding:
            return await asyncio.to_thread(model.plan, parsed, attachments)


def outline(
    given: Mapping[str, JsonValue], parsed: BaseModel, links: Sequence[Link], sources: Sequence[Source]
) -> Plan:
    """A provisional plan, with a cost of 0, for a job whose files do not all exist yet."""
    labelled: dict[str, Any] = copy.deepcopy(dict(given))
    for link, source in zip(links, sources, strict=True):
        if link.index is None:
            labelled[link.field] = source.label
        else:
            labelled[link.field][link.index] = source.label
    filled = parsed.model_dump(mode="json")
    if "output_format" in filled:
        labelled["output_format"] = filled["output_format"]
    return Plan(labelled, [], filled.get("n") or 1, filled.get("num_inference_steps") or 1, 0)
