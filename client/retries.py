"""Which failures are worth another try, and after how long."""

import random
import time
from contextlib import suppress

import httpx

from inkmill.client.errors import APIError, InkmillError, Unreachable

_PASSING = (408, 429, 500, 502, 503, 504)


class Retries:
    """Decides whether to retry one request. It gives up `seconds` after the first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.reset()

    def reset(self) -> None:
        self._failures = 0
        self._deadline = 0.0

    def pause_after(self, failure: httpx.Response | httpx.RequestError | APIError) -> float:
        """The seconds to wait before the next try. Raises the failure, if there is to be none."""
        error = _as_error(failure)
        if not self._failures:
            self._deadline = time.monotonic() + self._seconds
        pause = min(0.25 * 2 ** min(self._failures, 5), 5) * random.uniform(0.75, 1)
        self._failures += 1
        if isinstance(failure, httpx.Response) and isinstance(error, APIError):
            error.final = failure.headers.get("x-should-retry") == "false"
            with suppress(KeyError, ValueError):
                error.retry_seconds = float(failure.headers["retry-after"])
                pause = max(pause, error.retry_seconds)
        lasting = isinstance(error, APIError) and (error.final or error.status not in _PASSING)
        if (
            lasting
            or isinstance(failure, httpx.UnsupportedProtocol)
            or time.monotonic() + pause > self._deadline
        ):
            raise error
        return pause


def _as_error(failure: httpx.Response | httpx.RequestError | APIError) -> InkmillError:
    if isinstance(failure, APIError):
        return failure
    url = failure.request.url
    origin = f"{url.scheme}://{url.netloc.decode()}"
    if isinstance(failure, httpx.RequestError):
        return Unreachable(f"No answer from {origin} ({str(failure) or type(failure).__name__}).")
    try:
        error = failure.json()["error"]
        return APIError(error["message"], failure.status_code, error.get("code"), error.get("param"))
    except (ValueError, KeyError, TypeError):  # a proxy's page, or the store's XML
        answer = f"{failure.status_code} {failure.reason_phrase}"
        return APIError(f"{origin}{url.path} answered {answer}.", failure.status_code)
