"""Sends the webhooks that are owed, signed as Standard Webhooks specifies, until they are received."""

import asyncio
import hashlib
import logging
import random
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial

import pydantic_core
from standardwebhooks import Webhook

from inkmill.api.outbound import Outbound, OutboundError
from inkmill.api.replicate.views import is_prediction, view_prediction
from inkmill.api.service import Service
from inkmill.api.views import rfc3339, view_group
from inkmill.infra.outages import persist
from inkmill.infra.queue.groups import Group
from inkmill.infra.queue.job import Delivery, Job
from inkmill.infra.queue.outbox import Outbox, OwedWebhook

log = logging.getLogger(__name__)

_IN_FLIGHT = 1024
_PER_RECEIVER = 64  # so that an owner's slow host leaves room for its others
_BATCH = 16  # Starting one takes about a millisecond, in which no request is served.
_LONGEST_BACKOFF_SECONDS = 3600
_GONE = 410  # the specification's way for a receiver to say "stop"


class WebhookSender:
    """Takes due webhooks from the outbox, and records how each attempt went."""

    def __init__(self, service: Service, outbound: Outbound) -> None:
        self.due = asyncio.Event()
        self._service = service
        self._settings = service.settings
        self._outbound = outbound
        self._outbox = Outbox(service.database)
        self._sending: dict[asyncio.Task[None], OwedWebhook] = {}

    async def send_due(self) -> None:
        more = True
        while more and (room := _IN_FLIGHT - len(self._sending)):
            taken, more = await self._outbox.take(
                self._sending.values(),
                limit=min(_BATCH, room),
                room=room,
                per_receiver=_PER_RECEIVER,
                lease_seconds=self._settings.webhook_timeout_seconds + self._settings.lease_seconds,
            )
            for owed in taken:
                sending = asyncio.create_task(self._deliver(owed))
                self._sending[sending] = owed
                sending.add_done_callback(self._done)

    async def finish(self, seconds: float) -> None:
        """Let deliveries under way end, so that a restart repeats as few as it can."""
        if self._sending:
            await asyncio.wait(list(self._sending), timeout=seconds)

    def _done(self, sending: asyncio.Task[None]) -> None:
        del self._sending[sending]
        self.due.set()
        if not sending.cancelled() and (error := sending.exception()):  # its lease brings it back
            log.error("A webhook could not be made", exc_info=error)

    async def _deliver(self, owed: OwedWebhook) -> None:
        subject = owed.subject
        assert subject.finished
        status_code = None
        problem = None
        asked_seconds = 0.0
        try:
            status_code, asked_seconds = await self._post(subject)
            if not 200 <= status_code < 300:
                problem = f"The URL was answered with HTTP {status_code}."
        except OutboundError as error:
            problem = f"The URL {error}."

        now = time.time()
        attempts = (subject.delivery.attempts if subject.delivery else 0) + 1
        owed_since = subject.resent if isinstance(subject, Job) and subject.resent else subject.finished
        seconds_left = owed_since + self._settings.webhook_retry_seconds - now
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
        await persist(partial(self._outbox.record, owed, delivery, retry_seconds))
        ids = {"job": subject.id} if isinstance(subject, Job) else {"owner": subject.owner}
        log.info(f"Webhook {delivery.status}", extra={**ids, "attempt": attempts, "problem": problem})

    def _event(self, subject: Job | Group) -> object:
        assert subject.finished
        timestamp = rfc3339(subject.finished)
        if isinstance(subject, Group):
            return {"type": "group.ended", "timestamp": timestamp, "data": view_group(subject)}
        if is_prediction(subject):
            return view_prediction(self._service, subject, subject.order.base_url)
        view = self._service.view(subject, subject.order.base_url)
        return {"type": f"job.{subject.status}", "timestamp": timestamp, "data": view}

    async def _post(self, subject: Job | Group) -> tuple[int, float]:
        url = subject.order.webhook if isinstance(subject, Job) else subject.webhook
        assert url
        secret = await persist(partial(self._service.authenticator.webhook_secret, subject.owner))
        body = pydantic_core.to_json(self._event(subject))
        message_id = _message_id(subject)
        now = datetime.now(UTC)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret).sign(message_id, now, body),
        }
        seconds = self._settings.webhook_timeout_seconds
        status_code, answer = await self._outbound.post(url, body, headers, seconds)
        return status_code, retry_after_seconds(answer.get("Retry-After", ""), time.time())


def _message_id(subject: Job | Group) -> str:
    """It includes the time of creation, because an erased job's id or group's name can be used again."""
    if isinstance(subject, Job):
        name = subject.id.removeprefix("job_")
    else:
        name = hashlib.sha256(subject.scope.encode()).hexdigest()[:28]
    return f"msg_{name}{round(subject.created * 1000):x}"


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
