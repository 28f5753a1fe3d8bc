import pytest

from inkmill.worker.native.pacing import Pacing

FRAME_SECONDS = 0.08


def listen(speed, listeners):
    """The chunks and the stalls of 10 s of speech that is made `speed` times as fast as it plays."""
    pacing = Pacing()
    chunks = stalls = 0
    runs_dry_at = 0
    for frame in range(1, 126):
        now, seconds = 100 + frame * FRAME_SECONDS / speed, frame * FRAME_SECONDS
        if pacing.due_at <= now:
            stalls += 0 < runs_dry_at < now
            runs_dry_at = max(runs_dry_at, now) + seconds - pacing.sent_seconds
            pacing.note_chunk(now, seconds, listeners)
            chunks += 1
    return chunks, stalls


@pytest.mark.parametrize(("speed", "listeners"), [(20, 1), (1.05, 1), (10, 50), (2.4, 512), (1.4, 512)])
def test_a_listener_whose_speech_is_made_fast_enough_never_stalls(speed, listeners):
    assert listen(speed, listeners)[1] == 0


@pytest.mark.parametrize("speed", [1.3, 1.1, 1.01, 0.95, 0.5])
def test_a_crowded_worker_that_falls_behind_sends_fewer_chunks_each_second(speed):
    assert speed * listen(speed, 512)[0] < 2.4 * listen(2.4, 512)[0]


def test_speech_that_is_too_slow_stalls_a_few_times_and_does_not_stutter():
    assert 0 < listen(0.8, 1)[1] < 12
