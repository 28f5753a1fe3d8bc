"""Asks a service in OpenAI's moderations format about a job. With no answer, nothing passes."""

import asyncio
import io
import re
from collections.abc import Iterator, Sequence

import httpx
from pydantic import BaseModel, Field, JsonValue, StrictBool, ValidationError

from inkmill.infra.errors import Unavailable
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.moderation import ModerationService, moderation_was_ended
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import GenerationError, InputError
from inkmill.pipeline.pictures.inline import data_url
from inkmill.pipeline.pictures.read import reread_picture
from inkmill.pipeline.pictures.sniff import picture_format

_REFUSALS = (400, 413, 415, 422)  # These are about one question, so asking it again would not help.
_MOST_PICTURE_BYTES = 14_000_000  # OpenAI takes 20 MB, and base64 adds a third.
_LONGEST_SIDE = 2048
_LABEL = re.compile(r"sha256:[0-9a-f]{64}|job:job_[0-9a-f]{28}/[0-9]+|(file:file|voice:voice)_[0-9a-f]{28}")


class _Result(BaseModel):
    flagged: StrictBool
    categories: dict[str, bool | None] = {}


class _Reply(BaseModel):
    results: list[_Result] = Field(min_length=1)


class Moderator:
    """Both checks raise InputError for what is flagged, and Unavailable while the service is away."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._own_service = ModerationService.from_settings(settings)
        self._patience_seconds = settings.moderation_patience_seconds
        self._http: httpx.AsyncClient | None = None

    async def check_input(self, job: Job, files: Sequence[bytes]) -> None:
        pictures = [await asyncio.to_thread(_as_url, file) for file in files if picture_format(file)]
        await self._check("input", "\n\n".join(_words_in(job.order.input)), pictures)

    async def check_output(self, artifact: Artifact, written: str) -> None:
        """`written` is what the model has written on the way. The format has no place for audio."""
        texts = [written, *_words_in(dict(artifact.details))]
        pictures = []
        if artifact.content_type.startswith("image/"):
            pictures.append(await asyncio.to_thread(_as_url, artifact.data))
        elif artifact.content_type.startswith("text/"):
            texts.append(artifact.data.decode(errors="replace"))
        await self._check("output", "\n\n".join(dict.fromkeys(filter(None, texts))), pictures)

    async def _check(self, part: str, text: str, picture_urls: Sequence[str]) -> None:
        # OpenAI takes one picture in a request.
        questions: list[JsonValue] = [
            [{"type": "image_url", "image_url": {"url": url}}] for url in picture_urls
        ]
        if text.strip():
            questions.insert(0, text)
        for question in questions:
            results = await self._ask(question)
            if any(result.flagged for result in results):
                found = sorted(
                    {name for result in results for name, is_so in result.categories.items() if is_so}
                )
                reason = f": {', '.join(found)[:200]}" if found else ""
                raise InputError(
                    f"The job's {part} was blocked by moderation{reason}.", code="content_blocked"
                )

    async def _ask(self, question: JsonValue) -> list[_Result]:
        service = self._own_service or await ModerationService.published(self._database)
        if service is None and await moderation_was_ended(self._database):
            return []
        if service is None:
            raise _away("No API or worker was given --moderation-url.")
        self._http = self._http or httpx.AsyncClient(timeout=None)
        body = {"input": question, "model": service.model} if service.model else {"input": question}
        headers = {"Authorization": f"Bearer {service.api_key}"} if service.api_key else {}
        try:
            async with asyncio.timeout(self._patience_seconds):
                answer = await self._http.post(service.url, json=body, headers=headers)
            if answer.status_code in _REFUSALS:
                message = f"The moderation service refused to judge the job, with HTTP {answer.status_code}."
                raise GenerationError(message, code="moderation_unavailable")
            if not answer.is_success:
                raise _away(f"--moderation-url was answered with HTTP {answer.status_code}.")
            return _Reply.model_validate_json(answer.content).results
        except (httpx.HTTPError, TimeoutError) as error:
            raise _away(f"--moderation-url did not answer: {type(error).__name__}.") from None
        except ValidationError:
            raise _away("--moderation-url did not answer in OpenAI's moderations format.") from None


def _away(cause: str) -> Unavailable:
    return Unavailable("The moderation service is away.", code="moderation_unavailable", cause=cause)


def _words_in(value: JsonValue) -> Iterator[str]:
    """Every string in `value` except the labels of files. A plug-in may give its fields any name."""
    if isinstance(value, str) and value and not _LABEL.fullmatch(value):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _words_in(member)


def _as_url(picture: bytes) -> str:
    """The picture as it is, if such a service can be expected to read it, or else a smaller PNG."""
    kind = str(picture_format(picture)).lower()
    if kind in ("png", "jpeg", "webp") and len(picture) <= _MOST_PICTURE_BYTES:
        return data_url(picture, f"image/{kind}")
    image = reread_picture(picture, "A picture")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    image.save(file, "png")
    return data_url(file.getvalue(), "image/png")
