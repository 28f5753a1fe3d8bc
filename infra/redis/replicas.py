"""Decides how many of Redis's replicas must have a change before it counts."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
# A primary that is cut off from its replicas may be about to be replaced. Sentinel waits half as long.
PATIENCE_SECONDS = 60


class Replicas:
    """With no number `given`, a change waits for one replica whenever Redis has any."""

    def __init__(self, given: int | None, *, expected: bool) -> None:
        self.wanted = given or 0
        self.missing = False  # Redis should have a replica, and has none.
        self._given = given
        self._expected = expected
        self._looked_at = -math.inf
        self._seen_at = -math.inf
        self._history = ""  # Redis's replication id, which a failover or a restart changes

    def take_look(self) -> bool:
        """Whether the caller should now pass a fresh reply to INFO to `see`."""
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return False
        self._looked_at = time.monotonic()
        return True

    def see(self, info: Mapping[str, Any]) -> None:
        if self._given == 0:
            return
        now = time.monotonic()
        history = str(info.get("master_replid"))
        has_replica = any(_is_replica(facts) for name, facts in info.items() if name.startswith("slave"))
        if has_replica:
            self._expected = True
            self._seen_at = now
        elif history != self._history:
            self._seen_at = -math.inf
        self._history = history
        if self._expected and not has_replica and not self.missing:
            log.error("Redis has no replica left")
        self.missing = self._expected and not has_replica
        if self._given is None:
            self.wanted = int(now - self._seen_at < PATIENCE_SECONDS)


def _is_replica(facts: object) -> bool:
    """`redis-cli --rdb` is listed too, but listens on no port, and acknowledges nothing."""
    return isinstance(facts, dict) and facts.get("state") == "online" and bool(facts.get("port"))
