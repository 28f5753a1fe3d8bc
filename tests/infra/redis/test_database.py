import asyncio

import pytest
from redis.exceptions import ResponseError

from harness.ports import free_port
from harness.servers import TlsRedisServer
from inkmill.infra.errors import Misconfigured, Unavailable
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.keyspace import Key

pytestmark = pytest.mark.anyio


async def test_a_redis_that_would_evict_jobs_is_refused(desk):
    desk.redis.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    try:
        with pytest.raises(Misconfigured, match="allkeys-lru"):
            await desk.database.open()
    finally:
        desk.redis.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")


async def test_a_redis_that_syncs_late_draws_a_warning(desk):
    assert await desk.database.check() == []
    desk.redis.config_set("appendfsync", "everysec")
    try:
        [warning] = await desk.database.check()
    finally:
        desk.redis.config_set("appendfsync", "always")
    assert "appendfsync" in warning


async def test_records_of_another_format_are_left_alone(desk):
    desk.redis.hset(Key.FORMAT(), "format", 99)
    with pytest.raises(Misconfigured, match="format 99"):
        await desk.database.open()


async def test_a_wrong_password_is_explained_and_not_shown(redis_server):
    with pytest.raises(Misconfigured, match="--redis-url") as refusal:
        await Database(f"redis://nobody:hunter2@127.0.0.1:{redis_server.port}").open(patience_seconds=0)
    assert "hunter2" not in str(refusal.value)


async def test_a_redis_that_is_not_there_is_named():
    port = free_port()
    with pytest.raises(Misconfigured, match=str(port)):
        await Database(f"redis://127.0.0.1:{port}").open(patience_seconds=0)


@pytest.fixture
def tls_redis(tmp_path):
    server = TlsRedisServer(tmp_path / "tls").start()
    yield server
    server.kill()


def test_a_job_runs_over_tls_and_outlasts_a_restart_of_redis(tls_redis, cluster):
    url = f"rediss://localhost:{tls_redis.tls_port}/0?ssl_ca_certs={tls_redis.authority}"
    cluster.settings["redis_url"] = url
    cluster.start_api()
    job = cluster.submit()
    tls_redis.kill()
    tls_redis.start()
    cluster.start_worker()
    cluster.finish(job)


@pytest.mark.parametrize(("host", "trusted"), [("localhost", False), ("127.0.0.1", True)])
async def test_a_certificate_of_another_authority_or_name_is_refused_unless_the_url_waives_it(
    tls_redis, host, trusted
):
    url = f"rediss://{host}:{tls_redis.tls_port}/0"
    with pytest.raises(Misconfigured, match="certificate verify failed"):
        await Database(f"{url}?ssl_ca_certs={tls_redis.authority}" if trusted else url).open(0)
    waived = Database(f"{url}?ssl_cert_reqs=none")
    await waived.open(0)
    await waived.close()


@pytest.mark.parametrize("url", ["localhost:6379", "redis://localhost:port", "redis://localhost?colour=red"])
def test_a_url_that_cannot_work_is_refused_at_once(url):
    with pytest.raises(Misconfigured, match="--redis-url"):
        Database(url)


@pytest.mark.parametrize("password", ["ab/cd", "/abcd", "12/ab", "12#ab", "12?ab"])
def test_a_password_that_would_be_read_as_the_address_is_explained(password):
    with pytest.raises(Misconfigured, match="percent-encode"):
        Database(f"redis://:{password}@redis.invalid")


async def test_commands_at_once_share_a_trip_and_each_gets_its_own_reply_or_error(desk):
    def reads():
        return desk.redis.info("stats")["total_reads_processed"]

    before, ask = reads(), desk.database.command
    asked = [*(ask("INCR", "count") for _ in range(100)), ask("HGET", "count", "x"), ask("GET", "\ud800")]
    *counts, wrong_type, unsendable = await asyncio.gather(*asked, return_exceptions=True)
    assert counts == list(range(1, 101))
    assert (type(wrong_type), type(unsendable)) == (ResponseError, UnicodeEncodeError)
    assert reads() - before < 10


async def test_redis_gets_the_first_callers_next_command_before_the_last_caller_of_its_trip_wakes(desk):
    counts_on_waking = []

    async def ask_twice():
        await desk.database.command("PING")
        counts_on_waking.append(desk.redis.get("count"))
        await desk.database.command("INCR", "count")

    await asyncio.gather(*(ask_twice() for _ in range(100)))
    assert counts_on_waking[0] is None
    assert counts_on_waking[-1] is not None


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_caller_that_gives_up_takes_no_other_reply_with_it(desk, turns):
    quitter, other = (asyncio.create_task(desk.database.command("ECHO", word)) for word in "ab")
    for _ in range(turns):
        await asyncio.sleep(0)
    quitter.cancel()
    assert (await other, await desk.database.command("ECHO", "c")) == ("b", "c")


async def test_an_outage_fails_every_command_of_a_trip_and_scripts_work_again_after_it(desk, redis_server):
    job = await desk.submit()
    redis_server.kill()
    try:
        errors = await asyncio.gather(*(desk.queue.get(job.id) for _ in range(3)), return_exceptions=True)
    finally:
        redis_server.start()
    assert [type(error) for error in errors] == [Unavailable] * 3
    assert (await desk.queue.get(job.id)).id == job.id
