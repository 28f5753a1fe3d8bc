import httpx
import pytest

from inkmill.api.http.streaming import NOTHING, EventStream, event
from inkmill.infra.errors import NotFound


@pytest.mark.anyio
@pytest.mark.parametrize(("ping_seconds", "pings"), [(-1, 2), (60, 0)])
async def test_a_stream_pings_only_through_a_long_silence_and_ends_with_its_error(
    monkeypatch, ping_seconds, pings
):
    async def events():
        yield event({"prompt": "a\nb\u2028c"}, "progress")
        yield NOTHING
        yield NOTHING
        raise NotFound("Gone.")

    monkeypatch.setattr("inkmill.api.http.streaming._PING_SECONDS", ping_seconds)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(EventStream(events()))) as http:
        first, *middle, last, _ = (await http.get("http://test/")).text.split("\n\n")
    assert first == 'event: progress\ndata: {"prompt":"a\\nb\\u2028c"}'
    assert middle == [": ping"] * pings
    assert last.startswith('event: error\ndata: {"error":{"message":"Gone."')
