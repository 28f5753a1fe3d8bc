"""The data folder of `inkmill up`, after a power cut or on a full disk."""

import resource
import subprocess

import pytest
import redis

from harness.cluster import clean_environment
from harness.commands import INKMILL
from harness.ports import free_port
from inkmill.cli.up.embedded_redis import EmbeddedRedis
from inkmill.infra.errors import Misconfigured


@pytest.fixture
def log_file(tmp_path):
    """The append-only file of a Redis that was killed after two writes."""
    embedded = EmbeddedRedis(tmp_path)
    assert embedded.reserve()
    server = embedded.start()
    with redis.Redis.from_url(embedded.url) as client:
        for key in ("first", "second"):
            client.set(key, b"ends in a zero\0")
    server.wait(0)
    [path] = tmp_path.glob("redis/appendonlydir/*.incr.aof")
    return path


@pytest.mark.parametrize("tail", [bytes(3_000_000), b"*3\r\n$3\r\nSET\r\n$5\r\nth" + bytes(500)], ids=len)
def test_after_a_power_cut_all_that_was_acknowledged_is_there(tmp_path, log_file, tail):
    log_file.write_bytes(log_file.read_bytes() + tail)
    (tmp_path / "inkmill.json").write_bytes(b"")
    embedded = EmbeddedRedis(tmp_path)
    assert embedded.reserve()
    server = embedded.start()
    with redis.Redis.from_url(embedded.url) as client:
        assert client.mget("first", "second") == [b"ends in a zero\0"] * 2
    server.wait(0)


def test_damage_before_the_end_is_named_with_its_remedy_and_left_alone(tmp_path, log_file):
    damaged = log_file.read_bytes().replace(b"*3", bytes(2), 1)
    log_file.write_bytes(damaged)
    with pytest.raises(Misconfigured, match=r"check-aof --fix"):
        EmbeddedRedis(tmp_path).start()
    assert log_file.read_bytes() == damaged


@pytest.mark.parametrize("start", [b"VALKEY999", b"REDIS0099"])
def test_another_servers_files_are_not_called_damaged(tmp_path, log_file, start):
    [base] = log_file.parent.glob("*.base.rdb")
    base.write_bytes(start + base.read_bytes()[len(start) :])
    with pytest.raises(Misconfigured, match="another server") as refusal:
        EmbeddedRedis(tmp_path).start()
    assert "are damaged" not in str(refusal.value)


@pytest.mark.parametrize("room_bytes", [0, 4096])
def test_a_disk_that_takes_no_more_is_named(tmp_path, room_bytes):
    done = subprocess.run(
        [INKMILL, "up", "--model=sandbox", "--workers=0", f"--port={free_port()}", f"--data={tmp_path}"],
        env=clean_environment(),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, room_bytes)),
    )
    assert (done.returncode, "Free some space" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
