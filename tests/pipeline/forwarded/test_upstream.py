"""What each bad reply is taken for. tests/worker/test_forwarding.py shows what then becomes of the job."""

import asyncio
import base64
import threading

import pytest
from fastapi import Response
from fastapi.responses import JSONResponse

from harness.omni import Omni, Twist, refusal
from harness.waiting import until
from inkmill.pipeline.catalog import find_family
from inkmill.pipeline.errors import GenerationError, InputError, UpstreamFault
from inkmill.pipeline.family import Limits
from inkmill.pipeline.forwarded.model import Errand
from inkmill.pipeline.forwarded.upstream import Upstream
from tests.pipeline.forwarded.models import MODELS, picture, recording

pytestmark = pytest.mark.anyio


def connect(omni, source, seconds=20):
    return Upstream(omni.url, source, api_key="s3cret", timeout_seconds=seconds, max_reply_bytes=100_000)


async def make(omni, name, twist, seconds=20, **fields):
    async def play(content_type, chunk):
        pass

    family, source = MODELS[name]
    model = find_family(family)(source, None, Limits(max_image_pixels=10_000), None)
    request = model.request_type(prompt=omni.twist("twisted", twist), **fields)
    return await model.make(request, Errand(connect(omni, source, seconds), [], 1, name, print, play))


def holding(encoded):
    return JSONResponse({"data": [{"b64_json": encoded}]})


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (Response(), "is empty"),
        (Response("<html>Welcome</html>"), "not the JSON"),
        (JSONResponse([]), "not the JSON"),
        (JSONResponse({"data": []}), "no picture"),
        (JSONResponse({"data": [{"url": "elsewhere.png"}]}), "no picture"),
        (holding("not base64!"), "not valid base64"),
        (holding(picture()[:72]), "truncated or damaged PNG"),
        (holding(picture((200, 200))), "megapixels"),
        (holding("A" * 100_000), "over 100,000 bytes"),
        (JSONResponse({"error": "Out of memory"}), "500: Out of memory"),
        (refusal(503, "The engine died."), "503: The engine died."),
        (Response(status_code=307, headers={"location": "/v1/models"}), "307"),
    ],
)
async def test_a_reply_with_no_whole_picture_is_a_fault(omni, reply, said):
    with pytest.raises(UpstreamFault, match=said) as raised:
        await make(omni, "plain", Twist(reply=reply))
    assert raised.value.tried


@pytest.mark.parametrize(
    ("kind", "body", "content_type", "said"),
    [
        ("wav", b"", "audio/wav", "no audio"),
        ("mp3", b"ID3\4 and then nothing", "audio/mpeg", "cannot be decoded"),
        ("flac", base64.b64decode(recording(1)), "audio/flac", "cannot be decoded"),
        ("pcm", b"odd", "audio/pcm", "cannot be decoded"),
        ("pcm", b"<html>", "text/html", "not audio"),
    ],
    ids=range(5),
)
async def test_a_reply_with_no_audio_in_the_format_asked_for_is_a_fault(omni, kind, body, content_type, said):
    with pytest.raises(UpstreamFault, match=said):
        await make(omni, "preset", Twist(reply=Response(body, media_type=content_type)), output_format=kind)


async def test_a_broken_or_stalled_reply_is_a_fault(omni):
    with pytest.raises(UpstreamFault, match="cut short"):
        await make(omni, "plain", Twist(cut=True))
    for name in ("plain", "preset"):
        with pytest.raises(UpstreamFault, match=r"within 0\.1 s"):
            await make(omni, name, Twist(hold=threading.Event()), seconds=0.1)


async def test_a_refusal_keeps_the_upstreams_words_but_not_its_key(omni):
    with pytest.raises(InputError, match=r"422: Too wide\.$"):
        await make(omni, "plain", Twist(reply=JSONResponse({"detail": "Too wide."}, 422)))
    with pytest.raises(GenerationError, match=r"401: Wrong key: \[its key\]$"):
        await make(omni, "plain", Twist(reply=refusal(401, "Wrong key: s3cret")))


async def test_an_upstream_with_another_model_is_not_ready_and_says_which_it_has(omni):
    assert await connect(omni, "maker/any").obstacle() is None
    assert "maker/any, and not maker/other" in await connect(omni, "maker/other").obstacle()


async def test_every_4xx_fails_a_job_but_a_timeout(omni):
    with pytest.raises(UpstreamFault, match="408: Later") as raised:
        await make(omni, "plain", Twist(reply=refusal(408, "Later.")))
    assert raised.value.tried
    for status in (403, 404, 409, 429):
        with pytest.raises(GenerationError, match=f"{status}: No"):
            await make(omni, "plain", Twist(reply=refusal(status, "No.")))


async def test_an_upstream_that_is_away_costs_no_attempt():
    omni = Omni("maker/any").start()
    omni.stop()
    with pytest.raises(UpstreamFault, match="cannot be reached") as raised:
        await make(omni, "plain", Twist())
    assert not raised.value.tried


@pytest.mark.parametrize(("status", "ready"), [(302, True), (404, True), (503, False)])
async def test_only_a_5xx_from_the_health_route_holds_a_worker_back(status, ready):
    omni = Omni("maker/any").start()
    omni.healthy, omni.sick_status = False, status
    obstacle = await connect(omni, "maker/any").obstacle()
    omni.stop()
    assert (obstacle is None) == ready


async def test_an_edit_that_was_given_up_counts_against_the_upstream_until_it_is_over(omni):
    upstream = connect(omni, MODELS["edit"][1])
    assert await upstream.obstacle() is None
    go_on = threading.Event()
    fields = {"prompt": omni.twist("given up", Twist(hold=go_on)), "seed": 1}

    async def edit():
        uploads = [("image", ("0.png", base64.b64decode(picture()), "image/png"))]
        async with upstream.post("/images/edits", fields, uploads):
            pass

    editing = asyncio.create_task(edit())
    await asyncio.to_thread(until, lambda: omni.heard("given up"))
    editing.cancel()
    await asyncio.wait([editing])
    assert upstream.lingering == 1
    go_on.set()
    await asyncio.to_thread(until, lambda: not upstream.lingering)
