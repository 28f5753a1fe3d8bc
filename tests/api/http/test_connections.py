import asyncio
import http.client
import json
import socket
from contextlib import closing, suppress

import pytest
import uvicorn

from inkmill.api.http.connections import MAX_HEADER_BYTES, Connection

UPGRADE = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_that_offers_http_2_keeps_its_body_and_its_connection(service, chunked):
    body = json.dumps({"input": {"prompt": "a kite"}}).encode()
    for _ in range(2):
        answer = service.http.post(
            "/v1/jobs/check", content=iter([body]) if chunked else body, headers=UPGRADE
        )
        assert answer.json()["input"]["prompt"] == "a kite"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        pytest.param(
            b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * MAX_HEADER_BYTES, 431, id="endless header"
        ),
        pytest.param(b"GET /" + b"x" * MAX_HEADER_BYTES, 431, id="endless URL"),
        pytest.param(b"GET /caf\xc3\xa9 HTTP/1.1\r\n\r\n", 400, id="unescaped URL"),
        pytest.param(b"POST /v1/jobs HTTP/1.1\r\nContent-Length: many\r\n\r\n", 400, id="no length"),
        pytest.param(b"CONNECT /healthz HTTP/1.1\r\n\r\n", 400, id="CONNECT"),
    ],
)
def test_what_is_no_request_is_refused_in_the_one_shape(service, sent, status):
    with socket.create_connection(("127.0.0.1", service.port), 20) as connection:
        with suppress(ConnectionError):
            connection.sendall(sent)
        answer = http.client.HTTPResponse(connection)
        answer.begin()
        assert (answer.status, json.load(answer)["error"]["type"]) == (status, "invalid_request_error")


WHOLE, HALF = b"GET / HTTP/1.1\r\n\r\n", b"GET / HTTP/1.1\r\nCookie: "


@pytest.mark.parametrize(("sent", "answers"), [(b"", 0), (HALF, 0), (WHOLE, 1), (WHOLE + HALF, 1)])
def test_headers_that_never_end_lose_their_connection_but_a_slow_answer_does_not(sent, answers):
    async def slow(scope, receive, send):
        await asyncio.sleep(0.6)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def converse():
        config = uvicorn.Config(
            slow, http=Connection, lifespan="off", log_config=None, timeout_keep_alive=0.4
        )
        state = uvicorn.server.ServerState()
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(config, state, {}), "127.0.0.1", 0
        )
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(sent)
        with closing(server), closing(writer):
            return await asyncio.wait_for(reader.read(), 20)

    assert asyncio.run(converse()).count(b"204 No Content") == answers
