"""The route that gives a speech's sentences as captions."""

import html
import re
from collections.abc import Sequence
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, TypeAdapter

from inkmill.api.http.auth import authenticate
from inkmill.api.routes.queries import refuse_unknown_parameters
from inkmill.api.service import service_of
from inkmill.infra.errors import Conflict
from inkmill.infra.queue.job import Status

router = APIRouter(tags=["Jobs"])

# SRT has no escapes. An invisible word joiner in these places keeps players from seeing markup or a time.
_SRT_MARKUP = re.compile(r"<(?=[/A-Za-z])|\{(?=\\)|--(?=>)")


class Sentence(BaseModel):
    text: str
    start: float
    end: float


_SENTENCES = TypeAdapter(list[Sentence])


@router.get("/v1/jobs/{job_id}/captions", response_class=Response)
async def get_captions(request: Request, job_id: str, format: Literal["vtt", "srt"] = "vtt") -> Response:
    """The sentences of a speech that was made with `timestamps`, as WebVTT or SRT."""
    job = await service_of(request).jobs.get(await authenticate(request), job_id)
    refuse_unknown_parameters(request)
    if job.status is not Status.SUCCEEDED:
        message = f"This job's status is {job.status}. Only one that has succeeded has captions."
        raise Conflict(message, code="unusable_job")
    if job.detail("sentences") is None:
        raise Conflict("Only speech that was made with `timestamps` has captions.", code="unusable_job")
    sentences = _SENTENCES.validate_python(job.detail("sentences"))
    if format == "srt":
        return Response(as_srt(sentences), media_type="application/x-subrip; charset=utf-8")
    return Response(as_vtt(sentences), media_type="text/vtt")


def as_vtt(sentences: Sequence[Sentence]) -> str:
    cues = (f"\n{_span(each, '.')}\n{html.escape(_line(each), quote=False)}\n" for each in sentences)
    return "WEBVTT\n" + "".join(cues)


def as_srt(sentences: Sequence[Sentence]) -> str:
    cues = []
    for number, sentence in enumerate(sentences, start=1):
        text = _SRT_MARKUP.sub("\\g<0>\u2060", _line(sentence))
        cues.append(f"{number}\n{_span(sentence, ',')}\n{text}\n\n")
    return "".join(cues)


def _line(sentence: Sentence) -> str:
    """An empty line would end the cue, and a control character has no place in one."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", sentence.text).strip()


def _span(sentence: Sentence, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, millis = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{millis:03}"

    return f"{clock(sentence.start)} --> {clock(sentence.end)}"
