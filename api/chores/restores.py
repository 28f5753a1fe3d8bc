"""Keeps the store's journal, and replays it on a Redis that may have been restored from a backup."""

from inkmill.api.service import Service
from inkmill.infra.errors import Unavailable


async def keep_journal(service: Service) -> None:
    """A restore takes a restart, so the journal is replayed once on each run of Redis."""
    database = service.database
    run_id = str((await database.command("INFO", "server")).get("run_id"))
    if await database.shared("replayed_on") != run_id:
        await _replay(service)
        await database.share("replayed_on", run_id)
    service.authenticator.keys_in_doubt = False
    await service.journal.note_keys()


async def _replay(service: Service) -> None:
    try:
        await service.pairing.check()  # An unmounted folder would look like an empty journal.
        unerased = await service.journal.replay_keys()
    except Unavailable:
        service.authenticator.keys_in_doubt = True
        raise
    service.authenticator.keys_in_doubt = False
    for owner in unerased:
        await service.eraser.erase_owner(owner)
    async for job in service.journal.revived_jobs():
        await service.eraser.erase_job(job.id)
    deletions = await service.journal.deletions()
    for owner, digests in deletions.items():
        await service.eraser.delete_again(owner, digests)
    await service.kept_loras.recount_all(also=deletions)
