"""The webhooks that are owed. The end of a job or a group adds one, in the same atomic step."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from inkmill.infra.queue.groups import Group
from inkmill.infra.queue.job import Delivery, Job
from inkmill.infra.redis.database import Database


@dataclass(frozen=True)
class OwedWebhook:
    receiver: str  # a name for one owner's webhooks to one host
    subject: Job | Group


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def take(
        self,
        sending: Collection[OwedWebhook],
        *,
        limit: int,
        room: int,
        per_receiver: int,
        lease_seconds: float,
    ) -> tuple[list[OwedWebhook], bool]:
        """Up to `limit` due webhooks, and whether it is worth asking again at once.

        The sender is `sending` some already, and has `room` for that many more. Each webhook falls due
        again after the lease, unless its attempt is recorded.
        """
        more, taken = await self._database.script(
            "take_webhooks",
            receivers=Counter(owed.receiver for owed in sending),
            owners=Counter(owed.subject.owner for owed in sending),
            limit=limit,
            room=room,
            per_receiver=per_receiver,
            lease_seconds=lease_seconds,
        )
        types: dict[str, type[Job | Group]] = {"job": Job, "group": Group}
        webhooks = [
            OwedWebhook(receiver, types[kind].model_validate_json(subject))
            for kind, receiver, subject in taken
        ]
        return webhooks, bool(more)

    async def record(self, owed: OwedWebhook, delivery: Delivery, retry_seconds: float | None) -> None:
        subject = owed.subject
        await self._database.script(
            "record_webhook",
            subject=subject.id if isinstance(subject, Job) else subject.scope,
            receiver=owed.receiver,
            delivery=delivery.model_dump_json(),
            status=delivery.status,
            retry_seconds=retry_seconds,
        )
