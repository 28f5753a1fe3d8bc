import time

import pytest

from harness.clock import SkewedRedis
from harness.waiting import until
from inkmill.infra.clock import time_bounds
from inkmill.infra.redis.keyspace import Key

DAYS = 86_400


@pytest.fixture
def skewed(cluster, tmp_path):
    cluster.redis.kill()
    cluster.redis = SkewedRedis(tmp_path / "skewed").start()
    cluster.settings |= {"redis_url": cluster.redis.url, "lease_seconds": 1, "sweep_seconds": 0.3}
    return cluster


def jump(cluster, seconds):
    """Set Redis's clock, and wait until expiry has run twice by it."""
    redis = cluster.redis.client
    cluster.redis.set_offset(seconds)
    until(lambda: abs(redis.time()[0] - time.time() - seconds) < 5)
    rounds = set()
    until(lambda: rounds.add(redis.get(Key.CHORE("expire"))) or len(rounds - {None}) > 3)


def test_a_redis_clock_that_jumps_deletes_no_file_refuses_no_key_and_strands_no_job(skewed):
    skewed.start_api()
    worker = skewed.start_worker()
    with skewed.client(skewed.create_key(per_minute=5)) as http:
        fresh = skewed.finish(skewed.submit(http=http))
        slow = skewed.until_step(
            skewed.submit(prompt="[slow]", num_inference_steps=200, deadline_seconds=900)
        )
        jump(skewed, 8 * DAYS)
        waiting = skewed.submit(http=http)
        assert skewed.get(slow)["status"] == "running"
        worker.kill()
        jump(skewed, -8 * DAYS)
        until(lambda: skewed.get(slow)["status"] == "queued")
        skewed.cancel(slow, waiting, skewed.submit(http=http))
    jump(skewed, 0)
    assert skewed.download(fresh)
    assert skewed.get(waiting)["status"] == "canceled"


def test_a_jump_of_the_machines_clock_moves_only_one_bound(monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + DAYS)
    assert time_bounds() == pytest.approx((now, now + DAYS), abs=60)
