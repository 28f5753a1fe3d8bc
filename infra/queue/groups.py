"""A group is a named set of one owner's jobs. The first job makes its group, in `submit.lua`."""

from pydantic import Json

from inkmill.infra.queue.job import Delivery, Record, Status
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key, scope


class Group(Record):
    """A group at one moment. Its counts include the jobs that have since been erased."""

    owner: str
    name: str
    counts: dict[Status, int]
    created: float
    closed: float | None = None
    finished: float | None = None  # when it was closed and its last job had ended
    webhook: str | None = None
    delivery: Json[Delivery] | None = None

    @property
    def scope(self) -> str:
        return scope(self.owner, self.name)


class Groups:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, owner: str, name: str) -> Group | None:
        return _read(await self._database.script("get_group", scope=scope(owner, name)))

    async def all(self, owner: str) -> list[Group]:
        names = await self._database.command("SMEMBERS", Key.OWNED_GROUPS(owner))
        return [group for name in names if (group := await self.get(owner, name))]

    async def close(self, group: Group, webhook: str | None, receiver: str | None) -> Group | None:
        """A group that is closed already stays as it is."""
        return _read(
            await self._database.script("close_group", scope=group.scope, webhook=webhook, receiver=receiver)
        )

    async def cancel(self, group: Group) -> None:
        """Cancel its open jobs a batch at a time, so that Redis serves others in between."""
        before = "+inf"
        while before:
            before = await self._database.script("cancel_group", scope=group.scope, before=before)

    async def expire(self, age_seconds: float) -> None:
        """Forget the groups that have had no open job, and owed no webhook, for `age_seconds`."""
        while scopes := await self._database.script(
            "expired", part="groups", age_seconds=age_seconds, limit=100
        ):
            for each in scopes:
                await self._database.script("erase_group", scope=each, age_seconds=age_seconds)

    async def erase(self, group: Group) -> None:
        await self._database.script("erase_group", scope=group.scope)

    async def erase_all(self, owner: str) -> None:
        for name in await self._database.command("SMEMBERS", Key.OWNED_GROUPS(owner)):
            await self._database.script("erase_group", scope=scope(owner, name))


def _read(stored: str | None) -> Group | None:
    return Group.model_validate_json(stored) if stored else None
