"""What a Redis must be like before it is trusted with jobs. Every process checks this as it starts."""

from collections.abc import Mapping, Sequence
from typing import Any

from inkmill.infra.errors import Misconfigured, Unavailable
from inkmill.infra.redis.keyspace import FORMAT, Key

OLDEST_REDIS = 7  # Scripts declare whether they may run when Redis is full.
RIGHTS = "~inkmill:* ~rq:* &inkmill:* +@all -@admin +bgrewriteaof"
# One use of each command that inkmill sends, with KEY for a key.
COMMANDS = (
    *("DEL KEY", "EXISTS KEY", "EXPIRE KEY 1", "GET KEY", "SET KEY 1", "UNLINK KEY", "TIME"),
    *("HDEL KEY 1", "HEXISTS KEY 1", "HGET KEY 1", "HGETALL KEY", "HINCRBY KEY 1 1", "HINCRBYFLOAT KEY 1 1"),
    *("HKEYS KEY", "HMGET KEY 1", "HSET KEY 1 1", "HSETNX KEY 1 1", "HVALS KEY"),
    *("LINDEX KEY 1", "LLEN KEY", "LPOP KEY", "LPOS KEY 1", "LPUSH KEY 1", "LRANGE KEY 1 1"),
    *("LREM KEY 1 1", "RPUSH KEY 1", "SADD KEY 1", "SMEMBERS KEY", "SRANDMEMBER KEY", "SREM KEY 1"),
    *("ZADD KEY 1 1", "ZCARD KEY", "ZCOUNT KEY 1 1", "ZRANDMEMBER KEY", "ZRANGE KEY 1 1"),
    *("ZRANGEBYSCORE KEY 1 1", "ZRANK KEY 1", "ZREM KEY 1", "ZREMRANGEBYSCORE KEY 1 1"),
    *("ZREVRANGEBYSCORE KEY 1 1", "ZSCORE KEY 1", "INFO", "PING"),
    *("RENAME KEY KEY", "RENAMENX KEY KEY", "SCAN 0", "ZPOPMIN KEY", "PTTL KEY"),
)
_CHANNELS = (Key.CHANGES(), Key.WEBHOOKS(), Key.PARENT_NEWS(), Key.MODEL_NEWS("any"), Key.WORKER_NEWS("any"))


def check_server(info: Mapping[str, Any]) -> None:
    """Check a reply to INFO. Raises Misconfigured, or Unavailable for a replica."""
    version = str(info["redis_version"])
    if int(version.partition(".")[0]) < OLDEST_REDIS:
        raise Misconfigured(f"Redis is version {version}, but inkmill needs {OLDEST_REDIS} or later.")
    if info.get("cluster_enabled"):
        raise Misconfigured(
            "Redis is in cluster mode, where one script cannot change several keys. "
            "Use a single primary, with replicas and Sentinel if it must fail over."
        )
    if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):  # The second is Valkey's name.
        raise Misconfigured("--redis-url leads to a Sentinel. Write it as redis+sentinel://HOST:PORT/NAME.")
    policy = info.get("maxmemory_policy")
    if info.get("maxmemory") and policy != "noeviction":
        raise Misconfigured(
            f"Redis's maxmemory-policy is {policy}, which drops jobs when full. Set it to noeviction."
        )
    if info.get("role") == "slave":
        message = "It is a read-only replica. Give the primary's address."
        raise Unavailable(message, code="redis_unavailable", cause=message)


def check_persistence(info: Mapping[str, Any]) -> None:
    if not info.get("aof_enabled", True):
        raise Misconfigured(
            "Redis has no append-only file and no replica, so if it is killed it loses accepted jobs. "
            "Start it with `appendonly yes` and `appendfsync always`, or give it a replica. "
            "To run on it as it is, add --accept-redis-loss."
        )


def needed_commands(replicas: int) -> list[list[str]]:
    """All are checked at the start, because a script that lacks one stops halfway and is not undone."""
    keys = (Key.INSTALLATION(), Key.RQ_JOB("any"))
    commands = [command.replace(" KEY", f" {key}").split() for command in COMMANDS for key in keys]
    commands += [["HSET", key.value.replace("%s", "any"), "1", "1"] for key in Key]
    commands += [["PUBLISH", channel, "1"] for channel in _CHANNELS]
    commands += [["SUBSCRIBE", channel] for channel in _CHANNELS]
    if replicas:
        commands += [["WAIT", "1", "1"], ["PUBLISH", Key.BARRIER(), "1"]]
    return commands


def check_rights(refused: Sequence[Sequence[str]]) -> None:
    if refused:
        name, *words = refused[0]
        subject = "the channel" if name in ("PUBLISH", "SUBSCRIBE") else "the key"
        raise lacking_rights(f"It may not run {name}" + (f" on {subject} {words[0]}" if words else ""))


def lacking_rights(detail: str) -> Misconfigured:
    return Misconfigured(f"The Redis user lacks a right. {detail}. Give it these ACL rules: {RIGHTS}")


def wrong_format(stored: str) -> str:
    """What to say of a Redis in another format. Words follow the number while a migration is unfinished."""
    fact = f"Redis holds format {stored}, but this release reads {FORMAT}."
    if int(stored.split()[0]) > FORMAT:
        return f"{fact} Use the later release that wrote it."
    return f"{fact} Stop every API and worker, and run `inkmill migrate`."
