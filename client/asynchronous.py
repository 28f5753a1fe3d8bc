"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import date
from pathlib import Path
from typing import Self, Unpack

import httpx

from inkmill.client.accounts import Limits
from inkmill.client.errors import APIError
from inkmill.client.events import EventReader
from inkmill.client.flows import Filters, Flows, Input, Options
from inkmill.client.records import (
    ApiKey,
    Event,
    File,
    Group,
    Job,
    Json,
    Model,
    Output,
    Page,
    Plan,
    Usage,
)
from inkmill.client.retries import Retries
from inkmill.client.transport import Done, Flow, Outcome, Result, advance


class AsyncClient:
    """The asyncio form of `Client`, with the same methods and arguments."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout_seconds: float = 60,
        retry_seconds: float = 30,
        http: httpx.AsyncClient | None = None,
    ) -> None:
        self._flows = Flows(url, api_key, timeout_seconds, retry_seconds)
        self._http = http or httpx.AsyncClient(limits=httpx.Limits(max_connections=None))

    async def generate(
        self, input: Input, *, timeout_seconds: float | None = None, **options: Unpack[Options]
    ) -> Job:
        return await self._run(self._flows.generate(input, options, timeout_seconds))

    async def submit(
        self, input: Input, *, idempotency_key: str | None = None, **options: Unpack[Options]
    ) -> Job:
        return await self._run(self._flows.submit(input, options, idempotency_key))

    async def check(self, input: Input, **options: Unpack[Options]) -> Plan:
        return await self._run(self._flows.check(input, options))

    async def get(self, job: Job | str) -> Job:
        return await self._run(self._flows.get(job))

    async def wait(self, job: Job | str, *, timeout_seconds: float | None = None) -> Job:
        return await self._run(self._flows.wait(job, timeout_seconds))

    async def watch(self, job: Job | str, *, previews: bool = True) -> AsyncGenerator[Event, None]:
        request, retries = self._flows.events_request(job, previews), Retries(self._flows.retry_seconds)
        reader = EventReader()
        while True:
            try:
                async with aclosing(await self._http.send(request, stream=True)) as response:
                    if response.is_success:
                        reader.rejoin()
                        async for chunk in response.aiter_bytes():
                            for event in reader.feed(chunk):
                                retries.reset()
                                yield event
                                if isinstance(event, Job):
                                    return
                        raise httpx.ReadError("the stream ended before the job", request=request)
                    await response.aread()
                pause = retries.pause_after(response)
            except (httpx.RequestError, APIError) as failure:
                pause = retries.pause_after(failure)
            await asyncio.sleep(pause)

    async def cancel(self, job: Job | str) -> Job:
        return await self._run(self._flows.cancel(job))

    async def delete(self, job: Job | str, *, destinations: bool = False) -> None:
        await self._run(self._flows.delete(job, destinations))

    async def download(self, output: Output) -> bytes:
        return await self._run(self._flows.download(output))

    async def save(self, job: Job | str, target: str | os.PathLike[str]) -> list[Path]:
        return await self._run(self._flows.save(job, target))

    async def jobs(
        self, *, limit: int | None = None, cursor: str | None = None, **filters: Unpack[Filters]
    ) -> Page:
        return await self._run(self._flows.jobs(filters, limit, cursor))

    async def models(self) -> list[Model]:
        return await self._run(self._flows.models())

    async def model(self, name: str | None = None) -> Model:
        return await self._run(self._flows.model(name))

    async def fleet(self) -> Json:
        return await self._run(self._flows.fleet())

    async def retry(self, job: Job | str, *, idempotency_key: str | None = None) -> Job:
        return await self._run(self._flows.retry(job, idempotency_key))

    async def resend_webhook(self, job: Job | str) -> Job:
        return await self._run(self._flows.resend_webhook(job))

    async def group(self, name: str) -> Group:
        return await self._run(self._flows.group(name))

    async def wait_for_group(self, name: str, *, timeout_seconds: float | None = None) -> Group:
        return await self._run(self._flows.wait_for_group(name, timeout_seconds))

    async def close_group(self, name: str, *, webhook: str | None = None) -> Group:
        return await self._run(self._flows.close_group(name, webhook))

    async def cancel_group(self, name: str) -> Group:
        return await self._run(self._flows.cancel_group(name))

    async def delete_group(self, name: str, *, destinations: bool = False) -> None:
        await self._run(self._flows.delete_group(name, destinations))

    async def upload(self, file: object) -> File:
        return await self._run(self._flows.upload(file))

    async def delete_file(self, file: File | str) -> None:
        await self._run(self._flows.delete_file(file))

    async def usage(
        self, first: date | str | None = None, last: date | str | None = None, *, owner: str | None = None
    ) -> list[Usage]:
        return await self._run(self._flows.usage(first, last, owner))

    async def me(self) -> ApiKey:
        return await self._run(self._flows.me())

    async def keys(self) -> list[ApiKey]:
        return await self._run(self._flows.keys())

    async def create_key(self, label: str, *, operator: bool = False, **limits: Unpack[Limits]) -> ApiKey:
        return await self._run(self._flows.create_key(label, operator, limits))

    async def change_key(
        self, key: ApiKey | str, *, label: str | None = None, **limits: Unpack[Limits]
    ) -> ApiKey:
        return await self._run(self._flows.change_key(key, label, limits))

    async def rotate_key(self, key: ApiKey | str) -> ApiKey:
        return await self._run(self._flows.rotate_key(key))

    async def revoke_key(self, key: ApiKey | str, *, erase: bool = False) -> None:
        await self._run(self._flows.revoke_key(key, erase))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run(self, flow: Flow[Result]) -> Result:
        outcome: Outcome = None
        # Between requests a flow reads, encodes and writes files, so it runs off the event loop.
        while not isinstance(step := await asyncio.to_thread(advance, flow, outcome), Done):
            outcome = None
            if isinstance(step, httpx.Request):
                try:
                    outcome = await self._http.send(step)
                except httpx.RequestError as failure:
                    outcome = failure
            else:
                await asyncio.sleep(step)
        return step.result
