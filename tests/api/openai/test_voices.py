import signal
from hashlib import sha256

from harness.sounds import wav
from harness.waiting import until


def test_a_voice_outlives_a_restart_retention_and_the_sweep_that_removes_a_stray_recording(cluster):
    cluster.start_api(sweep_seconds=1)
    form = {"data": {"name": "kept"}, "files": {"audio_sample": wav(1, seconds=2)}}
    voice = cluster.http.post("/v1/audio/voices", **form).raise_for_status().json()
    [key] = cluster.stored("voices/")
    cluster.api.signal(signal.SIGKILL)
    cluster.api.wait()

    stray = key.partition("-")[0] + "-" + "0" * 32
    (cluster.folder / "store" / stray).write_bytes(b"left by a crash")
    cluster.start_api(sweep_seconds=1, job_retention_seconds=1)
    until(lambda: stray not in cluster.stored("voices/"))
    assert cluster.stored("voices/") == [key]
    assert [each["id"] for each in cluster.http.get("/v1/audio/voices").json()["data"]] == [voice["id"]]


def test_sending_a_voice_again_restores_a_recording_that_is_gone(puppet):
    """A restore of Redis, or a kill while it was being deleted, leaves a voice with no file."""
    recording = wav(1, seconds=2)
    form = {"data": {"name": "revived"}, "files": {"audio_sample": recording}}
    voice = puppet.http.post("/v1/audio/voices", **form).json()
    [key] = puppet.stored(voice["id"])
    (puppet.settings["store"] / key).unlink()
    note = puppet.settings["store"] / "journal/deleted/operator" / sha256(key.encode()).hexdigest()[:32]
    note.parent.mkdir(parents=True, exist_ok=True)
    note.touch()
    assert puppet.http.post("/v1/audio/voices", **form).json() == voice
    assert not note.exists(), "it would delete the voice at Redis's next start"
    assert (puppet.stored(voice["id"]), puppet.read({"key": key})) == ([key], recording)
    puppet.http.delete("/v1/audio/voices/revived").raise_for_status()
    assert note.exists()
