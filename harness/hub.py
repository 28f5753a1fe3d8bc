"""Trained models from the hub, for the tests that can meet real weights."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


def download_or_skip(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{name} cannot be had from the hub: {error}")
