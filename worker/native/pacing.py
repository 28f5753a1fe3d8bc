"""Decides when a listener gets its next chunk of audio. Plain Python: no device, no Redis, no clock."""

_MARGIN_SECONDS = 0.1  # for a chunk's way to its listener
_LEAST_PAUSE_SECONDS = 0.02
_STALLED_PAUSE_SECONDS = 0.2
_MOST_PAUSE_SECONDS = 2
_CHUNKS_PER_SECOND = 500  # that a worker's listeners share, once they are past their first moments


class Pacing:
    """Follows one listener, who plays from its first chunk on.

    A chunk costs much the same whatever its size, so the next waits for half of what the listener can spare.
    On a worker that is behind, nobody has any to spare. Pauses grow there too, or it would never catch up.
    """

    def __init__(self) -> None:
        self.due_at = 0.0
        self.sent_seconds = 0.0
        self._first_at = 0.0
        self._last_at = 0.0
        self._runs_dry_at = 0.0
        self._least_pause = _LEAST_PAUSE_SECONDS

    def note_chunk(self, now: float, seconds: float, listeners: int) -> None:
        """It is being sent the audio up to `seconds`, by a worker that has so many `listeners`."""
        added = seconds - self.sent_seconds
        if not self.sent_seconds:
            self._first_at = now
        elif self._runs_dry_at < now and added < now - self._last_at:
            # It is made more slowly than it plays, and a few long stalls are better than a stutter.
            self._least_pause = max(2 * self._least_pause, _STALLED_PAUSE_SECONDS)
        self.sent_seconds = seconds
        self._last_at = now
        self._runs_dry_at = max(self._runs_dry_at, now) + added
        spare = self._runs_dry_at - now - _MARGIN_SECONDS
        # Speech that is made a third faster than it plays can always wait for a third of its age.
        in_crowd = min(listeners / _CHUNKS_PER_SECOND, (now - self._first_at) / 3)
        self.due_at = now + min(max(spare / 2, in_crowd, self._least_pause), _MOST_PAUSE_SECONDS)
