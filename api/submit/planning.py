"""Has a model plan a job, without holding up other requests."""

import asyncio
import copy
import io
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from pydantic import BaseModel, JsonValue

from inkmill.infra.queue.job import Job, Source
from inkmill.infra.settings import Settings
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Attachment, Link, Model, Plan

_SMALL_INPUT_BYTES = 4096  # Planning so small an input is quicker than handing it to a thread.
_USUAL_SIZE = (1024, 1024)
_LARGEST_STAND_IN = 4096 * 4096  # A parent that itself waits has not had its size checked.
_DECODES = 3  # how many run at once; each may hold a picture of the largest size


class Planner:
    def __init__(self, settings: Settings) -> None:
        self._reads_loras = bool(settings.loras)
        self.decoding = asyncio.Semaphore(_DECODES)

    async def plan(self, model: Model, parsed: BaseModel, attachments: Sequence[Attachment]) -> Plan:
        blocks = attachments or self._reads_loras or getattr(parsed, "loras", None)
        if not blocks and len(parsed.model_dump_json()) <= _SMALL_INPUT_BYTES:
            return model.plan(parsed, attachments)
        async with self.decoding:
            return await asyncio.to_thread(model.plan, parsed, attachments)

    async def estimate(self, model: Model, parsed: BaseModel, files: Sequence[Attachment | Job]) -> float:
        """The likely cost of a job that waits for others. Each `Job` stands for the output that it owes."""
        attachments = [
            await asyncio.to_thread(_stand_in, file) if isinstance(file, Job) else file for file in files
        ]
        try:
            return (await self.plan(model, parsed, attachments)).cost
        except InputError:  # A blank picture is no mask, and no recording.
            return max(file.cost for file in files if isinstance(file, Job))


def _stand_in(parent: Job) -> Attachment:
    """A blank picture of the size that the parent will draw, as far as that is known."""
    width, height = (parent.order.input.get(side) for side in ("width", "height"))
    size = _USUAL_SIZE
    if isinstance(width, int) and isinstance(height, int) and width * height <= _LARGEST_STAND_IN:
        size = (width, height)
    file = io.BytesIO()
    Image.new("1", size).save(file, "PNG")
    return Attachment(file.getvalue(), f"job:{parent.id}", None)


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
