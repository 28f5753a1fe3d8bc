import os
import random
import socket

_given = set()
# Test processes that run side by side draw from different ports.
_SHARE = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_SHARES = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))


def free_port(*offsets):
    """A port that is free, as are those at `offsets` above it.

    It lies below the kernel's range for outgoing connections, so that it stays free while a server restarts.
    """
    while True:
        port = random.SystemRandom().randrange(12_000 + _SHARE, 22_000, _SHARES)
        wanted = {port + offset for offset in (0, *offsets)}
        if not wanted & _given and all(map(_is_free, wanted)):
            _given.update(wanted)
            return port


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
