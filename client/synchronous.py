"""The blocking client."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import wraps
from typing import Concatenate, Self

import httpx

from inkmill.client.errors import APIError
from inkmill.client.events import EventReader
from inkmill.client.flows import Flows
from inkmill.client.records import Event, Job
from inkmill.client.retries import Retries
from inkmill.client.transport import Arguments, Done, Flow, Outcome, Result, advance


def _blocking(
    flow: Callable[Concatenate[Flows, Arguments], Flow[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    """Make a method that runs a flow to its end. It has the flow's arguments and docstring."""

    @wraps(flow)
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._run(flow(self._flows, *args, **kwargs))

    return method


class Client:
    """A connection to a service. `url` and `api_key` default to INKMILL_URL and INKMILL_API_KEY.

    A request that meets a temporary fault (the network, a quota, a 5xx) is retried for `retry_seconds`.
    Wherever a method takes a job, it also takes its id. The options of `generate`, `submit` and `check` are
    `model`, `priority`, `webhook`, `deadline_seconds`, `metadata`, `group` and `destination`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout_seconds: float = 60,
        retry_seconds: float = 30,
        http: httpx.Client | None = None,
    ) -> None:
        self._flows = Flows(url, api_key, timeout_seconds, retry_seconds)
        self._http = http or httpx.Client(limits=httpx.Limits(max_connections=None))

    generate = _blocking(Flows.generate)
    submit = _blocking(Flows.submit)
    check = _blocking(Flows.check)
    get = _blocking(Flows.get)
    wait = _blocking(Flows.wait)
    cancel = _blocking(Flows.cancel)
    delete = _blocking(Flows.delete)
    download = _blocking(Flows.download)
    save = _blocking(Flows.save)
    jobs = _blocking(Flows.jobs)
    models = _blocking(Flows.models)
    model = _blocking(Flows.model)
    fleet = _blocking(Flows.fleet)
    retry = _blocking(Flows.retry)
    resend_webhook = _blocking(Flows.resend_webhook)
    group = _blocking(Flows.group)
    wait_for_group = _blocking(Flows.wait_for_group)
    close_group = _blocking(Flows.close_group)
    cancel_group = _blocking(Flows.cancel_group)
    delete_group = _blocking(Flows.delete_group)
    upload = _blocking(Flows.upload)
    delete_file = _blocking(Flows.delete_file)
    voices = _blocking(Flows.voices)
    create_voice = _blocking(Flows.create_voice)
    delete_voice = _blocking(Flows.delete_voice)
    loras = _blocking(Flows.loras)
    upload_lora = _blocking(Flows.upload_lora)
    delete_lora = _blocking(Flows.delete_lora)
    captions = _blocking(Flows.captions)
    usage = _blocking(Flows.usage)
    me = _blocking(Flows.me)
    keys = _blocking(Flows.keys)
    create_key = _blocking(Flows.create_key)
    change_key = _blocking(Flows.change_key)
    rotate_key = _blocking(Flows.rotate_key)
    revoke_key = _blocking(Flows.revoke_key)

    def watch(self, job: Job | str, *, previews: bool = True) -> Generator[Event, None, None]:
        """Yield each Progress, Preview and Text, and last the ended Job. A broken stream is rejoined."""
        request, retries = self._flows.events_request(job, previews), Retries(self._flows.retry_seconds)
        reader = EventReader()
        while True:
            try:
                with closing(self._http.send(request, stream=True)) as response:
                    if response.is_success:
                        reader.rejoin()
                        for chunk in response.iter_bytes():
                            for event in reader.feed(chunk):
                                retries.reset()
                                yield event
                                if isinstance(event, Job):
                                    return
                        raise httpx.ReadError("the stream ended before the job", request=request)
                    response.read()
                pause = retries.pause_after(response)
            except (httpx.RequestError, APIError) as failure:
                pause = retries.pause_after(failure)
            time.sleep(pause)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, flow: Flow[Result]) -> Result:
        outcome: Outcome = None
        while not isinstance(step := advance(flow, outcome), Done):
            outcome = None
            if isinstance(step, httpx.Request):
                try:
                    outcome = self._http.send(step)
                except httpx.RequestError as failure:
                    outcome = failure
            else:
                time.sleep(step)
        return step.result
