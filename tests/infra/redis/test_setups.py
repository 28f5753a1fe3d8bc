"""Redis as operators run it: with replicas, Sentinel, access rules or in cluster mode."""

import re
import socket
from pathlib import Path

import pytest

import inkmill.infra
from harness.ports import free_port
from harness.servers import RedisServer, ValkeySentinel, ValkeyServer
from harness.waiting import until
from inkmill.infra.errors import Misconfigured
from inkmill.infra.redis.checks import COMMANDS, RIGHTS
from inkmill.infra.redis.database import Database
from inkmill.infra.redis.replicas import Replicas


def test_a_failover_to_a_lagging_replica_undoes_nothing_that_was_told(cluster):
    cluster.use_sentinel(replicas=1)
    cluster.settings["redis_url"] = cluster.redis.url.replace("//", f"//127.0.0.1:{free_port()},")
    cluster.start_api()
    accepted = [cluster.submit(webhook=cluster.receiver.url) for _ in range(3)]
    cluster.cancel(cluster.submit())  # Redis now has the script, and will run the next one at once.
    cluster.redis.cut_replication()
    assert cluster.get(accepted[0])["status"] == "queued"
    assert cluster.post().status_code == 503
    assert cluster.http.post(f"/v1/jobs/{accepted[0]['id']}/cancel").status_code == 503
    assert cluster.http.get(f"/v1/jobs/{accepted[0]['id']}").status_code == 503
    assert cluster.http.get("/readyz").status_code == 503

    cluster.redis.fail_over()
    cluster.start_worker()

    for job in accepted:
        cluster.finish(job)
    until(lambda: len(cluster.receiver.calls) >= 3)
    assert {call.json()["type"] for call in cluster.receiver.calls} == {"job.succeeded"}


def test_a_redis_that_would_forget_jobs_is_refused_though_it_forbids_config(cluster, tmp_path):
    stock = RedisServer(tmp_path / "stock", "--appendonly", "no", "--rename-command", "CONFIG", "").start()
    try:
        for role in ("api", "worker"):
            refused = cluster.run(role, redis_url=stock.url)
            assert (refused.wait(), "--accept-redis-loss" in refused.log) == (2, True)
        assert stock.client.keys() == []
        cluster.start_api(redis_url=stock.url, accept_redis_loss=True)
        cluster.submit()
    finally:
        stock.kill()


def test_a_replica_stands_in_for_the_file_and_after_a_failover_to_the_last_one_jobs_go_on(cluster):
    cluster.use_sentinel(replicas=1)
    cluster.redis.client.config_set("appendonly", "no")
    cluster.start_api()
    strict = cluster.client(cluster.key)
    strict.base_url = f"http://127.0.0.1:{(port := free_port())}"
    cluster.until_logged(cluster.run("api", port=port, redis_replicas=1), "Listening")
    job = cluster.submit()
    cluster.redis.primary.kill()
    until(lambda: cluster.post().status_code == 202, 60)
    assert cluster.get(job)["status"] == "queued"
    assert "inkmill_redis_replica_missing 1" in cluster.http.get("/metrics").text
    assert cluster.post(strict).status_code == 503


def test_valkey_runs_jobs(cluster, tmp_path):
    cluster.redis.kill()
    cluster.redis = ValkeyServer(tmp_path / "valkey").start()
    cluster.settings["redis_url"] = cluster.redis.url
    cluster.start_api()
    cluster.start_worker()
    cluster.finish(cluster.submit(group="lot", destination="a.png"))


@pytest.mark.anyio
async def test_a_sentinel_of_valkeys_is_known_for_one(tmp_path):
    server = ValkeySentinel(tmp_path).start()
    database = Database(server.url)
    try:
        with pytest.raises(Misconfigured, match="leads to a Sentinel"):
            await database.open(patience_seconds=0)
    finally:
        await database.close()
        server.kill()


def test_a_backup_is_no_replica(redis_server):
    replicas = Replicas(None, expected=False)
    redis_server.client.config_set("repl-diskless-sync-delay", 0)
    with socket.create_connection(("127.0.0.1", redis_server.port)) as backup:
        backup.sendall(b"SYNC\r\n")  # as `redis-cli --rdb` does
        until(lambda: redis_server.client.info("replication").get("slave0", {}).get("state") == "online")
        replicas.see(redis_server.client.info("replication"))
    assert (replicas.wanted, replicas.missing) == (0, False)


def as_user(redis, rules):
    redis.client.execute_command("ACL", "SETUSER", "mill", "reset", "on", ">secret", *rules.split())
    return redis.url.replace("//", "//mill:secret@")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ("~* +@all", "channel"),
        ("~inkmill:* &* +@all", "rq:job"),
        ("~* &* +@all -lpos", "LPOS"),
        ("~* &* +@all -@scripting", "script"),
    ],
)
async def test_a_user_that_lacks_a_right_is_refused_before_anything_changes(redis_server, rules, named):
    database = Database(as_user(redis_server, rules))
    with pytest.raises(Misconfigured, match=f"{named}.*ACL rules"):
        await database.open()
    await database.close()
    assert redis_server.client.keys() == []


def test_the_rights_that_a_refusal_asks_for_are_enough(cluster):
    cluster.settings["redis_url"] = as_user(cluster.redis, RIGHTS)
    cluster.start_api()
    cluster.start_worker()
    cluster.finish(cluster.submit(group="lot", destination="a.png", webhook=cluster.receiver.url))
    until(lambda: cluster.receiver.calls)
    assert cluster.redis.client.acl_log() == []


def test_the_rights_that_are_checked_cover_every_command_in_the_source():
    infra = Path(inkmill.infra.__file__).parent
    source = "".join(path.read_text() for path in infra.rglob("*") if path.suffix in (".lua", ".py"))
    used = set(re.findall(r"""(?:redis\.call|\.command)\(\s*['"]([A-Z]+)""", source))
    assert used - {command.split()[0] for command in COMMANDS} == {"PUBLISH", "CONFIG"}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("options", "named"),
    [(["--cluster-enabled", "yes"], "cluster mode"), (["--replicaof", "127.0.0.1"], "read-only replica")],
)
async def test_a_redis_in_cluster_mode_or_a_replica_is_refused(tmp_path, redis_server, options, named):
    if "--replicaof" in options:
        options = [*options, str(redis_server.port)]
    server = RedisServer(tmp_path, *options, "--cluster-port", str(free_port())).start()
    database = Database(server.url)
    try:
        with pytest.raises(Misconfigured, match=named):
            await database.open(patience_seconds=0)
    finally:
        await database.close()
        server.kill()


@pytest.mark.parametrize("rest", ["127.0.0.1:1", "127.0.0.1:port/name", "/name", "127.0.0.1:1/name/zero"])
def test_a_sentinel_url_that_cannot_work_is_refused_at_once(rest):
    with pytest.raises(Misconfigured, match=r"redis\+sentinel://HOST"):
        Database(f"redis+sentinel://{rest}")
