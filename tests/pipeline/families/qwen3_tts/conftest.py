import numpy as np
import pytest
import soundfile

from harness.speech_checkpoint import OTHER, make_checkpoint


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """A checkpoint of each kind, under names that do not give the kind away."""
    root = tmp_path_factory.mktemp("speech")
    return {
        "preset": make_checkpoint(root / "preset", "custom_voice"),
        "design": make_checkpoint(root / "design", "voice_design", OTHER),
        "clone": make_checkpoint(root / "clone", "base"),
    }


@pytest.fixture(scope="package")
def recording(tmp_path_factory):
    """Longer than the vocoder takes in one call, and not a whole number of frames."""
    path = tmp_path_factory.mktemp("recording") / "voice.wav"
    time = np.arange(70_001) / 24_000
    noise = np.random.default_rng(0).standard_normal(len(time))
    soundfile.write(path, 0.4 * np.sin(2000 * time**2) + 0.1 * noise * np.sin(9 * time), 24_000)
    return path
