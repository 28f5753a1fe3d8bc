"""Sends the webhooks that are owed, signed as Standard Webhooks specifies, until they are received."""

import asyncio
import logging
import random
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial

import pydantic_core
from standardwebhooks import Webhook

from inkmill.api.outbound import Outbound, OutboundError
from inkmill.api.replicate.views import is_prediction, view_prediction
from inkmill.api.service import Service
from inkmill.api.views import rfc3339
from inkmill.infra.job import Delivery, Job
from inkmill.infra.outages import persist
from inkmill.infra.outbox import Outbox

log = logging.getLogger(__name__)

_IN_FLIGHT = 1024
_PER_LANE = 64  # a lane is one owner's webhooks to one host, so a slow host holds up only itself
_BATCH = 100
_LONGEST_BACKOFF_SECONDS = 3600
_GONE = 410  # the specification's way for a receiver to say "stop"


class WebhookSender:
    def __init__(self, service: Service, outbound: Outbound) -> None:
        self.due = asyncio.Event()
        self._service = service
        self._settings = service.settings
        self._outbound = outbound
        self._outbox = Outbox(service.database)
        self._sending: dict[asyncio.Task[None], str] = {}  # each with its lane

    async def send_due(self) -> None:
        while limit := min(_BATCH, _IN_FLIGHT - len(self._sending)):
            taken = await self._outbox.take(
                limit=limit,
                per_lane=_PER_LANE,
                sending=Counter(self._sending.values()),
                lease_seconds=self._settings.webhook_timeout_seconds + self._settings.lease_seconds,
            )
            for lane, job in taken:
                sending = asyncio.create_task(self._deliver(job))
                self._sending[sending] = lane
                sending.add_done_callback(self._done)
            if len(taken) < limit:
                return

    async def finish(self, seconds: float) -> None:
        """Let deliveries under way end, so that a restart repeats as few as it can."""
        if self._sending:
            await asyncio.wait(list(self._sending), timeout=seconds)

    def _done(self, sending: asyncio.Task[None]) -> None:
        del self._sending[sending]
        self.due.set()
        if not sending.cancelled() and (error := sending.exception()):  # its lease brings it back
            log.error("A webhook could not be made", exc_info=error)

    async def _deliver(self, job: Job) -> None:
        assert job.finished
        status_code, problem, asked_seconds = None, None, 0.0
        try:
            status_code, asked_seconds = await self._post(job)
            if not 200 <= status_code < 300:
                problem = f"The URL was answered with HTTP {status_code}."
        except OutboundError as error:
            problem = f"The URL {error}."

        now, attempts = time.time(), (job.delivery.attempts if job.delivery else 0) + 1
        seconds_left = job.finished + self._settings.webhook_retry_seconds - now
        retry_seconds = None
        if problem and status_code != _GONE and seconds_left > asked_seconds:
            retry_seconds = min(max(backoff_seconds(attempts), asked_seconds), seconds_left)
        delivery = Delivery(
            status="pending" if retry_seconds else "failed" if problem else "delivered",
            attempts=attempts,
            last_status_code=status_code,
            last_error=problem,
            last_attempt_at=now,
            next_attempt_at=now + retry_seconds if retry_seconds else None,
        )
        await persist(partial(self._outbox.record, job, delivery, retry_seconds))
        log.info(f"Webhook {delivery.status}", extra={"job": job.id, "attempt": attempts, "problem": problem})

    async def _post(self, job: Job) -> tuple[int, float]:
        assert job.order.webhook
        assert job.finished
        secret = await persist(partial(self._service.authenticator.webhook_secret, job.owner))
        if is_prediction(job):
            event = view_prediction(self._service, job, job.order.base_url)
        else:
            view = self._service.view(job, job.order.base_url)
            event = {"type": f"job.{job.status}", "timestamp": rfc3339(job.finished), "data": view}
        body, now = pydantic_core.to_json(event), datetime.now(UTC)
        # An idempotency key gives a job's id out again once it is erased, so the id alone is not unique.
        message_id = f"msg_{job.id.removeprefix('job_')}{round(job.created * 1000):x}"
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret).sign(message_id, now, body),
        }
        seconds = self._settings.webhook_timeout_seconds
        status_code, answer = await self._outbound.post(job.order.webhook, body, headers, seconds)
        return status_code, retry_after_seconds(answer.get("Retry-After", ""), time.time())


def backoff_seconds(attempts: int) -> float:
    """About 1 s after the first attempt, doubling up to an hour, and spread so that retries do not bunch."""
    return min(2.0 ** min(attempts - 1, 30), _LONGEST_BACKOFF_SECONDS) * random.uniform(0.75, 1.25)


def retry_after_seconds(header: str, now: float) -> float:
    """The header holds seconds or a date. Anything else counts as no request to wait."""
    with suppress(ValueError):
        return max(0, float(header))
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(header)
        return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now)
    return 0
