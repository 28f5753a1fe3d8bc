"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import wraps
from typing import Any, Concatenate, Self

import httpx

from inkmill.client.errors import APIError
from inkmill.client.events import EventReader
from inkmill.client.flows import Flows
from inkmill.client.records import Event, Job
from inkmill.client.retries import Retries
from inkmill.client.transport import Arguments, Done, Flow, Outcome, Result, advance


def _awaitable(
    flow: Callable[Concatenate[Flows, Arguments], Flow[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    """Make a method that runs a flow to its end. It has the flow's arguments and docstring."""

    @wraps(flow)
    async def method(self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await self._run(flow(self._flows, *args, **kwargs))

    return method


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

    generate = _awaitable(Flows.generate)
    submit = _awaitable(Flows.submit)
    check = _awaitable(Flows.check)
    get = _awaitable(Flows.get)
    wait = _awaitable(Flows.wait)
    cancel = _awaitable(Flows.cancel)
    delete = _awaitable(Flows.delete)
    download = _awaitable(Flows.download)
    save = _awaitable(Flows.save)
    jobs = _awaitable(Flows.jobs)
    models = _awaitable(Flows.models)
    model = _awaitable(Flows.model)
    fleet = _awaitable(Flows.fleet)
    retry = _awaitable(Flows.retry)
    resend_webhook = _awaitable(Flows.resend_webhook)
    group = _awaitable(Flows.group)
    wait_for_group = _awaitable(Flows.wait_for_group)
    close_group = _awaitable(Flows.close_group)
    cancel_group = _awaitable(Flows.cancel_group)
    delete_group = _awaitable(Flows.delete_group)
    upload = _awaitable(Flows.upload)
    delete_file = _awaitable(Flows.delete_file)
    voices = _awaitable(Flows.voices)
    create_voice = _awaitable(Flows.create_voice)
    delete_voice = _awaitable(Flows.delete_voice)
    loras = _awaitable(Flows.loras)
    upload_lora = _awaitable(Flows.upload_lora)
    delete_lora = _awaitable(Flows.delete_lora)
    captions = _awaitable(Flows.captions)
    usage = _awaitable(Flows.usage)
    me = _awaitable(Flows.me)
    keys = _awaitable(Flows.keys)
    create_key = _awaitable(Flows.create_key)
    change_key = _awaitable(Flows.change_key)
    rotate_key = _awaitable(Flows.rotate_key)
    revoke_key = _awaitable(Flows.revoke_key)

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
