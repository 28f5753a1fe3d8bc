"""How a flow talks to the service, with no I/O, so that the sync and async clients share all of it.

A flow is a generator. It yields a request and is sent the outcome, or yields the seconds to pause for.
"""

import json
import os
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar
from urllib.parse import quote

import httpx

from inkmill.client.errors import InkmillError, Unreachable
from inkmill.client.records import ApiKey, File, Job, Json, Voice
from inkmill.client.retries import Retries

DEFAULT_URL = "http://127.0.0.1:8000"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Outcome = httpx.Response | httpx.RequestError | None
Flow = Generator[httpx.Request | float, Outcome, Result]


@dataclass(frozen=True)
class Done(Generic[Result]):
    result: Result


def advance(flow: Flow[Result], outcome: Outcome) -> httpx.Request | float | Done[Result]:
    try:
        return flow.send(outcome)
    except StopIteration as stop:
        return Done(stop.value)


class Transport:
    """Builds the requests to one service, and retries them."""

    def __init__(self, url: str | None, api_key: str | None, timeout_seconds: float, retry_seconds: float):
        self.url = _base_url((url or os.environ.get("INKMILL_URL") or DEFAULT_URL).strip())
        self.retry_seconds = retry_seconds
        self._timeout_seconds = timeout_seconds
        key = (os.environ.get("INKMILL_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise InkmillError("The API key holds characters that no key has. Copy it again.")
        self._headers = {"authorization": f"Bearer {key}"} if key else {}

    def _request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str | int | None] | None = None,
        body: Json | None = None,
        uploads: Mapping[str, tuple[str, bytes]] | None = None,
        form: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        hold_seconds: float = 0,
    ) -> httpx.Request:
        timeout = httpx.Timeout(self._timeout_seconds + max(hold_seconds, 0), connect=10, pool=None)
        content_type = {} if uploads else {"content-type": "application/json"}
        return httpx.Request(
            method,
            self.url + path,
            params={name: value for name, value in (query or {}).items() if value is not None},
            content=None if body is None else json.dumps(body),
            data=form,
            files=uploads,
            headers={**content_type, **self._headers, **(headers or {})},
            extensions={"timeout": timeout.as_dict()},
        )

    def _json(self, request: httpx.Request, *, repeatable: bool = True) -> Flow[Json]:
        response = yield from self._send(request, repeatable=repeatable)
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise Unreachable(f"{self.url} did not answer with JSON. Is it an inkmill service?") from None

    def _send(self, request: httpx.Request, *, repeatable: bool = True) -> Flow[httpx.Response]:
        retries = Retries(self.retry_seconds if repeatable else 0)
        while True:
            outcome = yield request
            assert outcome is not None
            if isinstance(outcome, httpx.Response) and outcome.is_success:
                return outcome
            yield retries.pause_after(outcome)


def _base_url(address: str) -> str:
    url = address if "://" in address else f"http://{address}"
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return url.rstrip("/").removesuffix("/v1")
    raise InkmillError(f"The service's address is {address!r}, but should be like {DEFAULT_URL}.")


def path_to(collection: str, item: Job | ApiKey | File | Voice | str) -> str:
    name = item if isinstance(item, str) else item.id
    # An empty name, or one of dots, would lead to another route.
    return f"/v1/{collection}/{quote(name, safe='') if name.strip('./') else '-'}"
