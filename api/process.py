"""An API process: the HTTP server, and beside it the reaper, the webhook sender and retention."""

import asyncio
import gc
import logging
import resource
import secrets
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import uvicorn

from inkmill.api.app import create_app
from inkmill.api.chores.discovery import Discovery, Opener
from inkmill.api.chores.restores import keep_journal
from inkmill.api.chores.retention import Retention
from inkmill.api.chores.scrubbing import scrub
from inkmill.api.chores.webhooks import WebhookSender
from inkmill.api.http.auth import Authenticator
from inkmill.api.http.connections import Connection
from inkmill.api.models import Models
from inkmill.api.outbound import AddressPolicy, Outbound
from inkmill.api.pairing import CHECK_SECONDS
from inkmill.api.service import Service
from inkmill.infra.accounts.api_keys import Keyring, new_webhook_secret
from inkmill.infra.errors import Misconfigured, Unavailable
from inkmill.infra.outages import repeat
from inkmill.infra.queue.moderation import publish_moderation, restore_moderation
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import comma_separated
from inkmill.infra.store import open_store
from inkmill.infra.store.links import LinkSigner

log = logging.getLogger(__name__)

_THREADS = 32
_BACKLOG = 4096
_SHUTDOWN_SECONDS = 3


async def serve(
    models: Models, database: Database, settings: Settings, open_model: Opener | None = None
) -> None:
    """Run until SIGTERM or SIGINT. With `open_model`, workers may bring more models. Raises Misconfigured."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    _allow_many_connections()
    outbound = Outbound(AddressPolicy(comma_separated(settings.allow_private_hosts)))
    service = await _open_service(models, database, outbound, settings)
    await service.pairing.start()
    await publish_moderation(database, settings)
    with suppress(Unavailable):  # Keys are refused until the chore succeeds.
        await keep_journal(service)
    webhooks = WebhookSender(service, outbound)
    retention = Retention(service)

    def hear(channel: str, message: str | None) -> None:
        if channel == Key.WEBHOOKS():
            webhooks.due.set()
        elif channel == Key.PARENT_NEWS():
            service.dependents.due.set()
        else:
            service.jobs.changes.announce(message)

    async def keep_moderation() -> None:
        await restore_moderation(database, settings)

    async def journal() -> None:
        await keep_journal(service)

    async def scrub_redis() -> None:
        await scrub(database)

    listener = _listen(settings)
    chores = [
        asyncio.create_task(chore)
        for chore in (
            database.listen([Key.CHANGES(), Key.WEBHOOKS(), Key.PARENT_NEWS()], hear),
            repeat(service.queue.reap, settings.beat_seconds),
            repeat(webhooks.send_due, settings.beat_seconds / 2, webhooks.due),
            repeat(retention.expire, retention.period_seconds),
            repeat(retention.sweep, retention.period_seconds),
            repeat(service.dependents.pass_on_due, settings.beat_seconds, service.dependents.due),
            repeat(service.authenticator.note_keys, settings.beat_seconds),
            repeat(service.pairing.note_use, settings.beat_seconds),
            repeat(keep_moderation, CHECK_SECONDS),
            repeat(journal, settings.beat_seconds),
            repeat(scrub_redis, settings.beat_seconds),
            repeat(service.pairing.check, CHECK_SECONDS),
            *([repeat(Discovery(service, open_model).discover, settings.beat_seconds)] if open_model else []),
        )
    ]
    gc.freeze()  # Otherwise each full collection would stall requests while it walks the imported modules.
    log.info("Listening", extra={"host": settings.host, "port": settings.port, "models": list(models)})
    await _Server(service).serve([listener])
    for chore in chores:
        chore.cancel()
    await webhooks.finish(_SHUTDOWN_SECONDS)


async def _open_service(
    models: Models, database: Database, outbound: Outbound, settings: Settings
) -> Service:
    await database.open()
    given = settings.webhook_secret
    secret = (
        given.get_secret_value() if given else await database.lasting("webhook_secret", new_webhook_secret())
    )
    authenticator = Authenticator(Keyring(database), settings, secret)
    await authenticator.check_exposure()
    link_secret = await database.lasting("link_secret", secrets.token_hex(32))
    store = open_store(settings, link_secret)
    links = LinkSigner(link_secret, settings.url_seconds)
    return Service(models, database, store, links, authenticator, outbound, settings)


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # it would print signed links
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,  # longer than a load balancer's, so that it is the one to close
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._changes = service.jobs.changes

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this ends long waits, and does not raise the signal again afterwards."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        yield

    def _stop(self) -> None:
        self.should_exit = True
        self._changes.close()


def _listen(settings: Settings) -> socket.socket:
    host = settings.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, settings.port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise Misconfigured(f"Cannot listen on --host {host} --port {settings.port}: {reason}.") from None


def _allow_many_connections() -> None:
    """Each waiting client holds a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
