"""Finds a checkpoint's files, in a folder or on the hub, and reads its configuration. No torch here."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.validation import validate

log = logging.getLogger(__name__)
Config = TypeVar("Config", bound=BaseModel)

SANDBOX = "sandbox"
_SINGLE_FILE_ADVICE = "Give such a file to --transformer, and the model that it belongs to with --model."
_CONFIGURATION = ("model_index.json", "inkmill.json", "*config.json")


class ConfigFile(BaseModel):
    """A JSON file of a checkpoint. A missing key means what its library assumes, and others are ignored."""

    model_config = ConfigDict(frozen=True)


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, which may be a hub's copy whose weights have yet to be fetched."""

    source: str  # as the operator typed it
    folder: Path
    commit: str | None = None  # of a hub id; later downloads are pinned to it, so no component can differ

    @classmethod
    def locate(cls, source: str, revision: str | None = None) -> "Checkpoint":
        """Find a folder or a hub id. From the hub, this downloads only the configuration files."""
        folder = Path(__file__).with_name(SANDBOX) if source == SANDBOX else Path(source).expanduser()
        if folder.is_dir():
            if revision:
                log.warning("--revision %s has no effect: %s is a folder, not a hub id.", revision, source)
            return cls(source, folder)
        if source.endswith((".safetensors", ".gguf")):
            raise SetupError(f"The model {source} is a single file. {_SINGLE_FILE_ADVICE}")
        if source.startswith((".", "/", "~")) or source.count("/") != 1:
            raise SetupError(f"The model {source} is not a folder, a hub id (owner/name) or {SANDBOX}.")
        snapshot = _download(source, revision, _CONFIGURATION)
        return cls(source, snapshot, commit=snapshot.name)

    def fetch(self, *patterns: str) -> None:
        """Make sure that the files which match are in `folder`."""
        if self.commit:
            _download(self.source, self.commit, patterns)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str, declaration: type[Config]) -> Config:
        """One JSON file, checked against its declaration."""
        try:
            return validate(declaration, json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError:
            message = f"The model {self.source} has no {name}."
            loose = [*self.folder.glob("*.safetensors"), *self.folder.glob("*.gguf")]
            if loose and not self.has("config.json"):
                message += f" It holds {min(loose).name}. {_SINGLE_FILE_ADVICE}"
            raise SetupError(message) from None
        except InputError as error:
            raise SetupError(f"In {name} of the model {self.source}, {error}") from None
        except (OSError, ValueError) as error:
            raise SetupError(f"{name} of the model {self.source} cannot be read: {error}") from None


def _download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's errors share no base class
        at = f" at revision {revision}" if revision else ""
        cause = " ".join(str(error).split())
        raise SetupError(
            f"The model {repository}{at} is not a folder here, and could not be downloaded: {cause}"
        ) from error
