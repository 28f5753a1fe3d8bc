"""/v1/audio/voices and /v1/audio/models. Front ends read them under different names, so each has several."""

import asyncio
import unicodedata
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from inkmill.api.http.auth import authenticate
from inkmill.api.openai.forms import read_body
from inkmill.api.openai.translation import Served, flatten
from inkmill.api.service import Service, service_of
from inkmill.api.views import as_response
from inkmill.infra.accounts.voices import Voice
from inkmill.infra.errors import BadRequest, NotFound
from inkmill.pipeline.audio.recordings import decode_recording
from inkmill.pipeline.family import SpeakingModel, clones
from inkmill.pipeline.pictures.inline import check_size
from inkmill.pipeline.validation import shown, validate

router = APIRouter(prefix="/v1/audio")


def _fit_for_a_path(name: str) -> str:
    if name.startswith(".") or "/" in name or any(unicodedata.category(each) == "Cc" for each in name):
        raise ValueError("should have no slash and no control character, and not begin with a dot")
    return name


_Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=100),
    AfterValidator(_fit_for_a_path),
]


class VoiceForm(BaseModel, extra="forbid"):
    name: _Name
    audio_sample: str = Field(
        description="From 1 to 30 s of the voice.", json_schema_extra={"format": "binary"}
    )
    ref_text: str | None = Field(None, max_length=2000, description="Its words, which make a closer clone.")
    type: Literal["audio_sample"] = "audio_sample"
    consent: str | None = Field(None, description="OpenAI's clients must send it. It is not checked.")
    speaker_description: str | None = Field(
        None, description="vLLM-Omni's clients may send it. It is unused."
    )


class VoiceView(BaseModel):
    id: str = Field(description="`voice` takes this, or the name.")
    name: str
    object: Literal["audio.voice"] = "audio.voice"
    type: Literal["preset", "audio_sample"] = "preset"
    ref_text: str | None = None
    bytes: int | None = None
    created_at: int | None = Field(None, description="In Unix seconds.")


class NewVoice(VoiceView):
    warnings: list[str]


class VoiceList(BaseModel):
    object: Literal["list"] = "list"
    data: list[VoiceView] = Field(description="The presets, and then the caller's own.")
    voices: list[VoiceView] = Field(description="The same.")
    uploaded_voices: list[VoiceView] = Field(description="The caller's own.")


class SpeechModel(BaseModel):
    id: str
    name: str


class SpeechModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[SpeechModel]
    models: list[SpeechModel] = Field(description="The same.")


_FORM: dict[str, Any] = {"content": {"multipart/form-data": {"schema": VoiceForm.model_json_schema()}}}


@router.get("/models", response_model=SpeechModelList)
async def list_speech_models(request: Request) -> Response:
    await authenticate(request)
    served = [Served(name, model.input_type) for name, model in service_of(request).models.items()]
    models = [SpeechModel(id=each.name, name=each.name) for each in served if "audio" in each.makes]
    return as_response(SpeechModelList(data=models, models=models))


@router.get("/voices", response_model=VoiceList)
async def list_voices(request: Request) -> Response:
    caller = await authenticate(request)
    service = service_of(request)
    speaking = [model for model in service.models.values() if isinstance(model, SpeakingModel)]
    presets = dict.fromkeys(name for model in speaking for name in model.presets)
    own = [_view(voice) for voice in await service.voices.all(caller.owner)]
    every = [VoiceView(id=name, name=name) for name in presets] + own
    return as_response(VoiceList(data=every, voices=every, uploaded_voices=own))


@router.post("/voices", response_model=NewVoice, openapi_extra={"requestBody": _FORM})
async def keep_voice(request: Request) -> Response:
    """Keeps a recording as a voice of this key, until it is deleted."""
    caller = await authenticate(request)
    service = service_of(request)
    service.pairing.refuse_if_mismatched()
    body = await read_body(request)
    form = validate(VoiceForm, flatten(body))
    recording = body.uploads.get(form.audio_sample)
    if recording is None or len(body.uploads) > 1:
        message = (
            "Send a multipart form whose one file is audio_sample, as `curl -F audio_sample=@voice.wav`."
        )
        raise BadRequest(message, param="audio_sample")
    check_size(len(recording), "audio_sample", service.settings.max_image_bytes)
    async with service.submissions.fetcher.slot(caller):
        await asyncio.to_thread(decode_recording, recording, "audio_sample")
    ref_text = (form.ref_text or "").strip() or None
    voice = await service.voices.add(caller.owner, form.name, recording, ref_text, caller.quota.per_minute)
    await service.journal.note_kept(caller.owner, voice)
    return as_response(NewVoice(**dict(_view(voice)), warnings=_warnings(service, form, voice)))


@router.delete("/voices/{voice_id}", status_code=204)
async def delete_voice(request: Request, voice_id: str) -> Response:
    """By its id or its name. Jobs that were submitted with it keep their own copies."""
    caller = await authenticate(request)
    service = service_of(request)
    voice = await service.voices.find(caller.owner, voice_id)
    if voice is None:
        raise NotFound(f"You have no voice {shown(voice_id)}.", code="voice_not_found")
    await service.eraser.erase_voice(caller.owner, voice)
    return Response(status_code=204)


def _view(voice: Voice) -> VoiceView:
    shared = voice.model_dump(include={"id", "name", "ref_text", "bytes"})
    return VoiceView(**shared, type="audio_sample", created_at=int(voice.created))


def _warnings(service: Service, form: VoiceForm, voice: Voice) -> list[str]:
    warnings = [f"{name} was ignored." for name in ("consent", "speaker_description") if getattr(form, name)]
    if not voice.ref_text:
        warnings.append("With no ref_text, the voice is cloned from its sound alone, which is less close.")
    if not any(map(clones, service.models.values())):
        warnings.append("No model on this server clones voices at present.")
    return warnings
