"""A stand-in for vLLM-Omni 0.30: its routes, field names, refusals and reply shapes, with no model.

Unlike the real server it refuses a field that it does not know, so that a misspelt one fails a test.
A picture's colour and a sound's samples follow from the seed.
tests/pipeline/forwarded/check_real_omni.py shows what the real routes do.
"""

import asyncio
import base64
import io
import json
import struct
import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np
import soundfile
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from harness.ports import free_port
from harness.waiting import until

THOUGHTS = ["A kite needs ", "a sky.</think>", "<recaption>A red kite, 风筝.</recaption>"]
WORDS = ["It is ", "a kite."]
SPOKEN_TOKENS = 7
_NO_END = "Qwen3-TTS Base did not emit codec EOS before its token budget; the generated audio is incomplete."
SystemPrompt = Literal["dynamic", "en_vanilla", "en_recaption", "en_think_recaption", "en_unified", "custom"]


class Drawing(BaseModel, extra="forbid"):
    model: str
    prompt: str
    response_format: Literal["b64_json"] = "b64_json"
    size: str | None = Field(None, pattern=r"^\d+x\d+$")
    negative_prompt: str | None = None
    num_inference_steps: int | None = Field(None, ge=1, le=200)
    guidance_scale: float | None = Field(None, ge=0, le=20)
    true_cfg_scale: float | None = Field(None, ge=0, le=20)
    seed: int | None = Field(None, lt=2**63)
    bot_task: Literal["think", "recaption", "think_recaption", "vanilla"] | None = None
    system_prompt: str | None = None


class Generation(Drawing):
    use_system_prompt: SystemPrompt | None = None


class Edit(Drawing):
    sys_type: SystemPrompt | None = None
    stream: bool = False


class Chat(BaseModel, extra="forbid"):
    model: str
    messages: list[dict]
    modalities: list[Literal["text"]]
    max_tokens: int
    seed: int
    stream: Literal[True]
    stream_options: dict
    sampling_params_list: list[dict] | None = None


class Speech(BaseModel, extra="forbid"):
    model: str
    input: str
    voice: str | None = None
    instructions: str | None = Field(None, max_length=500)
    response_format: Literal["wav", "pcm", "flac", "mp3", "opus"] = "wav"
    sample_rate: Literal[8000, 24000] = 24000
    speed: float = Field(1, ge=0.25, le=4)
    stream_format: Literal["sse"] | None = None
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] = "CustomVoice"
    language: str | None = None
    ref_audio: str | None = Field(None, pattern=r"^data:audio/")
    ref_text: str | None = None
    x_vector_only_mode: bool | None = None
    max_new_tokens: int | None = Field(None, ge=1, le=4096)
    seed: int | None = None


@dataclass
class Call:
    """One request that the stand-in has taken, and how it ended."""

    path: str
    fields: dict
    pictures: list
    authorization: str | None
    finished: bool = False
    abandoned: bool = False


@dataclass
class Twist:
    """A way in which one call goes wrong. A stream is held, cut or changed after its first event."""

    hold: threading.Event | None = None  # The reply waits until this is set.
    reply: Response | None = None  # This is sent in place of the proper reply, streamed or not.
    cut: bool = False  # The connection breaks.
    ending: list | None = None  # These events are sent in place of the rest of a stream.


def refusal(status, message):
    return JSONResponse(
        {"error": {"message": message, "type": "Error", "param": None, "code": status}}, status
    )


def colour(seed):
    return (seed % 256, 100, 200)


def samples(seed, rate=24000):
    return (8000 * np.sin(np.arange(rate // 2) * (0.05 + seed % 10 / 100))).astype("<i2")


class Omni:
    """The stand-in server. The models in `two_stage` reason before they draw, as Hunyuan does."""

    def __init__(self, *models, two_stage=()):
        self.models = list(models)
        self.two_stage = two_stage
        self.calls = []
        self.probes = 0
        self.healthy = True
        self.sick_status = 503
        self._twists = {}
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._app = app = FastAPI()
        app.get("/v1/models")(self._list)
        app.get("/health")(lambda: Response(status_code=200 if self.healthy else self.sick_status))
        app.post("/v1/{path:path}")(self._serve)

    def start(self):
        config = uvicorn.Config(self._app, port=self.port, log_level="critical", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()
        until(lambda: self._server.started)
        return self

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def twist(self, prompt, *twists):
        """The calls with this prompt take these twists in turn, and then go well. Returns the prompt."""
        self._twists[prompt] = list(twists)
        return prompt

    def heard(self, prompt):
        return [call for call in self.calls if _prompt(call.fields) == prompt]

    async def _list(self):
        self.probes += 1
        return {
            "object": "list",
            "data": [{"id": name, "object": "model", "owned_by": "vllm"} for name in self.models],
        }

    async def _serve(self, path: str, request: Request):
        pictures = []
        if path == "images/edits":
            form = await request.form()
            pictures = [Image.open(io.BytesIO(await file.read())) for file in form.getlist("image")]
            fields = {name: value for name, value in form.items() if name != "image" and value != ""}
        else:
            fields = await request.json()
        shape, answer = {
            "images/generations": (Generation, self._draw),
            "images/edits": (Edit, self._draw),
            "chat/completions": (Chat, self._chat),
            "audio/speech": (Speech, self._speak),
        }[path]
        try:
            asked = shape.model_validate(fields)
        except ValidationError as error:
            return refusal(400, str(error))
        if asked.model not in self.models:
            raise HTTPException(400, "Model mismatch")
        call = Call(
            path, asked.model_dump(exclude_unset=True), pictures, request.headers.get("authorization")
        )
        self.calls.append(call)
        twists = self._twists.get(_prompt(fields))
        twist = twists.pop(0) if twists else Twist()
        proper = twist.reply or answer(asked)
        if isinstance(proper, list):
            return StreamingResponse(_stream(proper, twist, call), media_type="text/event-stream")
        while twist.hold and not twist.hold.is_set() and not call.abandoned:
            call.abandoned = path != "images/edits" and await request.is_disconnected()
            await asyncio.sleep(0.01)
        if twist.cut:
            return StreamingResponse(_stream(["{"], twist, call), media_type="application/json")
        call.finished = not call.abandoned
        return proper

    def _draw(self, asked):
        if "Qwen-Image-Edit" in asked.model and (words := len(asked.prompt.split())) > 1024:
            too_long = f"`prompt` is too long: got {words} tokens, but `max_sequence_length` is 1024."
            return refusal(500, f"Image edit failed: {too_long}")
        file = io.BytesIO()
        size = asked.size or "96x64"
        Image.new("RGB", tuple(map(int, size.split("x"))), colour(asked.seed)).save(file, "PNG")
        picture = {
            "b64_json": base64.b64encode(file.getvalue()).decode(),
            "url": None,
            "revised_prompt": None,
        }
        whole = {"created": 1, "data": [picture], "output_format": "png", "size": size}
        if not getattr(asked, "stream", False):
            return JSONResponse(whole | {"cot_output": None})
        if asked.model not in self.two_stage:
            raise HTTPException(400, "Only a multi-stage pipeline streams.")
        chunk = {"object": "image.edit.chunk", "created": 1, "model": asked.model, "metrics": None}
        deltas = [chunk | {"type": "ar_delta", "delta": text, "index": 0} for text in THOUGHTS]
        return [*deltas, chunk | whole | {"type": "image"}, "[DONE]"]

    def _chat(self, asked):
        if asked.model in self.two_stage and not asked.sampling_params_list:
            return refusal(400, "No comprehension stage (is_comprehension=True) found in stage configs")
        chunk = {
            "id": "chatcmpl-1",
            "object": "chat.completion.chunk",
            "model": asked.model,
            "modality": "text",
        }
        choices = [{"delta": {"content": word}, "finish_reason": None} for word in WORDS]
        choices.append({"delta": {}, "finish_reason": "stop"})
        usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 13}}
        return [
            *(chunk | {"choices": [{"index": 0, **choice}]} for choice in choices),
            chunk | usage,
            "[DONE]",
        ]

    def _speak(self, asked):
        if not asked.model.endswith(asked.task_type):
            return refusal(400, "This checkpoint does another task.")
        if asked.task_type != "Base" and {"ref_text", "x_vector_only_mode"} & asked.model_fields_set:
            return refusal(400, "That field is for the Base task.")
        kind = asked.response_format
        rate = asked.sample_rate
        sound = samples(asked.seed, rate)
        tokens = min(SPOKEN_TOKENS, asked.max_new_tokens or 4096)
        withheld = asked.task_type == "Base" and tokens == asked.max_new_tokens
        if withheld and not asked.stream_format:
            return refusal(500, _NO_END)
        if not asked.stream_format:
            file = io.BytesIO()
            container = {"pcm": "RAW", "opus": "OGG"}.get(kind, kind.upper())
            subtype = {"pcm": "PCM_16", "opus": "OPUS"}.get(kind)
            soundfile.write(file, sound, rate, format=container, subtype=subtype)
            return Response(
                file.getvalue(),
                media_type="audio/" + {"mp3": "mpeg", "opus": "ogg"}.get(kind, kind),
                headers={"X-VLLM-OMNI-OUTPUT-TOKENS": str(tokens)},
            )
        if kind not in ("wav", "pcm") or asked.speed != 1:
            return refusal(400, "A stream is wav or pcm, at speed 1.")
        chunks = [part.tobytes() for part in np.split(sound, 4)]
        unknown = 0xFFFFFFFF
        if kind == "wav":
            about = (b"RIFF", unknown, b"WAVE", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", unknown)
            chunks.insert(0, struct.pack("<4sI4s4sIHHIIHH4sI", *about))
        delta = {"type": "speech.audio.delta", "response_format": kind}
        deltas = [delta | {"audio": base64.b64encode(chunk).decode()} for chunk in chunks]
        if withheld:
            return [*deltas, {"type": "speech.audio.error", "error": {"message": _NO_END, "code": 500}}]
        return [*deltas, {"type": "speech.audio.done", "usage": {"output_tokens": tokens}}]


def _prompt(fields):
    return fields.get("prompt") or fields.get("input") or fields["messages"][-1]["content"][-1]["text"]


async def _stream(events, twist, call):
    def encode(event):
        named = isinstance(event, dict) and event.get("type", "").startswith("speech.")
        data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
        return ((f"event: {event['type']}\n" if named else "") + f"data: {data}\n\n").encode()

    first = 1
    try:
        yield b"".join(map(encode, events[:first]))
        while twist.hold and not twist.hold.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if twist.cut:
            raise ConnectionAbortedError
        rest = b"".join(map(encode, events[first:] if twist.ending is None else twist.ending))
        for start in range(0, len(rest), 997):  # Lines, and even characters, arrive in pieces.
            yield rest[start : start + 997]
        call.finished = True
    finally:
        call.abandoned = not call.finished
