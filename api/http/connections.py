"""uvicorn's fast HTTP protocol, with what it lacks: limits on headers, and bodies behind an `Upgrade`.

Its other protocol, h11, keeps those bodies, but is slower and waits for ever for a request's headers.
"""

import asyncio
import json
from http import HTTPStatus

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inkmill.infra.errors import BadRequest, HeadersTooLarge, ServiceError

MAX_HEADER_BYTES = 65_536


class Connection(HttpToolsProtocol):
    _header_bytes = 0  # counted by whole reads, so the limit can be passed by one
    _plain_head = b""  # a request that asked for an upgrade, without that header

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """The keep-alive timer runs before the first request too, and only whole headers stop it."""
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, transport.close)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        try:
            self._feed(data)
        except httptools.HttpParserError:
            self._refuse(BadRequest("The request is not valid HTTP/1.1.", code="invalid_request"))
        else:
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(HeadersTooLarge(f"The URL and headers are over {MAX_HEADER_BYTES:,} bytes."))

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()
        if not self.parser.should_upgrade():
            return super().on_headers_complete()
        if (method := self.parser.get_method()) == b"CONNECT":
            raise httptools.HttpParserError
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self._plain_head = b"\r\n".join([*lines, b"", b""])
        return None

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def _feed(self, data: bytes) -> None:
        """Java and `curl --http2` offer an upgrade to HTTP/2, and the parser then skips the body."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's is

    def _refuse(self, error: ServiceError) -> None:
        body, status = json.dumps(error.body()), HTTPStatus(error.status)
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()
