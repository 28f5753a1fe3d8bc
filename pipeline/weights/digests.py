"""The SHA-256 of the single files that replace parts of a checkpoint. No torch here."""

from collections.abc import Mapping

from inkmill.pipeline.engine import EngineOptions


def file_digests(options: EngineOptions) -> Mapping[str, str]:
    """For `Provenance.files`."""
    return {}
