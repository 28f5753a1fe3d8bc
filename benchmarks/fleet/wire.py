"""An HTTP client that does almost nothing, because httpx spends more on a request than the API does."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

from benchmarks.fleet.rig import Json
from harness.cluster import Cluster

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_CONNECTIONS = 32
JOB: Json = {"input": {"prompt": "a large yellow star in the top left on a blue background"}}


def request(key: str, path: str, body: Json | None = None) -> bytes:
    """A POST if it has a body, and otherwise a GET."""
    data = json.dumps(body).encode() if body else b""
    head = (
        f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {key}\r\n"
    )
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


@dataclass(frozen=True)
class Wire:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def ask(self, request: bytes) -> bytes:
        self.writer.write(request)
        return await self.answer()

    async def answer(self) -> bytes:
        """The next answer's body. Raises unless it is a success."""
        head = await self.reader.readuntil(b"\r\n\r\n")
        body = await self.reader.readexactly(int(_LENGTH.findall(head)[0]))
        if not head.startswith(b"HTTP/1.1 2"):
            raise RuntimeError(f"The API answered {head[9:12].decode()}: {body.decode()}")
        return body


@asynccontextmanager
async def connect(cluster: Cluster) -> AsyncIterator[Wire]:
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.port)
    with closing(writer):
        yield Wire(reader, writer)


async def submit_many(cluster: Cluster, key: str, count: int, body: Json = JOB) -> list[str]:
    """Submit jobs as fast as the API takes them, and return their ids."""
    submit, turns, answers = request(key, "/v1/jobs", body), iter(range(count)), []

    async def client() -> None:
        async with connect(cluster) as wire:
            answers.extend([json.loads(await wire.ask(submit))["id"] for _ in turns])

    await asyncio.gather(*(client() for _ in range(_CONNECTIONS)))
    return answers
