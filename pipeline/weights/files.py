"""Finds the files that hold one part of a model, on disk or on the hub. No torch here."""

import json
import re
from functools import lru_cache
from pathlib import Path

from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.weights.names import translate
from inkmill.pipeline.weights.quantized import StoredTensor, index_file

PARTS = ("transformer", "text_encoder", "vae")
_STEMS = ("diffusion_pytorch_model", "model")


def single_files(options: EngineOptions) -> dict[str, tuple[Path, ...]]:
    """The files that replace parts of the checkpoint, by part. Those on the hub are downloaded."""
    sources = {part: getattr(options, part) for part in PARTS}
    return {part: _locate(part, source) for part, source in sources.items() if source}


def files_here(sources: str) -> tuple[Path, ...]:
    """The files that a flag such as `--transformer` names, if this machine has them all."""
    paths = tuple(Path(source).expanduser() for source in _sources(sources))
    return paths if all(path.is_file() for path in paths) else ()


def check_local_files(options: EngineOptions) -> None:
    """Raise SetupError if a single file on disk cannot be read. Those on the hub are left there."""
    for part in PARTS:
        for source in _sources(getattr(options, part) or ""):
            if not _is_on_hub(source):
                index_files(part, _locate(part, source))


def check_weights_in(folder: Path) -> list[Path]:
    """A checkpoint's weight files. Raises SetupError if the header of one cannot be read."""
    files = list(folder.rglob("[!.]*.safetensors"))
    for file in files:
        index_file(file)
    return files


def weight_files(folder: Path) -> tuple[Path, ...]:
    """The files under the usual names, or else the only weights that the folder holds."""
    for stem in _STEMS:
        if (index := folder / f"{stem}.safetensors.index.json").is_file():
            return tuple(folder / name for name in sorted(set(read_shard_index(index).values())))
        if (single := folder / f"{stem}.safetensors").is_file():
            return (single,)
    # macOS leaves a ._NAME beside each file that it copies.
    found = sorted([*folder.glob("[!.]*.safetensors"), *folder.glob("[!.]*.gguf")])
    if not found:
        raise SetupError(
            f"{folder} has no .safetensors or .gguf file. A pickle can run code, and is never read."
        )
    if len({re.sub(r"-\d+-of-\d+", "", path.name) for path in found}) > 1:
        raise SetupError(
            f"{folder} holds several sets of weights: {', '.join(path.name for path in found)}. "
            "Choose one with --transformer, --text-encoder or --vae."
        )
    return tuple(found)


def read_shard_index(index: Path) -> dict[str, str]:
    """Each tensor's name, with the name of the file that holds it."""
    try:
        return dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{index} is not an index of shards: {error!r}") from None


def index_files(part: str, paths: tuple[Path, ...]) -> dict[str, StoredTensor]:
    """The tensors of one part, under the names that its network asks for. Only headers are read."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        tensors.update(_index_once(path, fingerprint(path)))
    return translate(part, tensors)


def fingerprint(path: Path) -> str:
    """A value that changes whenever the file does."""
    try:
        status = path.stat()
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@lru_cache(maxsize=8)
def _index_once(path: Path, _fingerprint: str) -> dict[str, StoredTensor]:
    """An encoder's GGUF header holds its vocabulary, and takes seconds to parse."""
    return index_file(path)


def _sources(text: str) -> list[str]:
    """A part may be in several files, with commas between them."""
    if text and Path(text).expanduser().exists():
        return [text]
    return [source.strip() for source in text.split(",") if source.strip()]


def _is_on_hub(source: str) -> bool:
    looks_local = source.startswith((".", "/", "~")) or "://" in source or Path(source).exists()
    return source.count("/") >= 2 and not looks_local


def _locate(part: str, sources: str) -> tuple[Path, ...]:
    flag = f"--{part.replace('_', '-')}"
    paths: list[Path] = []
    for source in _sources(sources):
        path = Path(source).expanduser()
        if _is_on_hub(source):
            paths.append(_download(flag, source))
        elif path.is_dir():
            paths += weight_files(path)
        elif path.exists():
            paths.append(path)
        else:
            raise SetupError(
                f"{flag} is {source}, which is neither a file here nor OWNER/REPO/PATH on the hub."
            )
    return tuple(paths)


@lru_cache
def _download(flag: str, source: str) -> Path:
    """Download a file once in a process, so that the file which is hashed is the one that is loaded."""
    from huggingface_hub import hf_hub_download

    owner, repository, name = source.split("/", 2)
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", name))
    except Exception as error:  # the hub's errors share no base class
        cause = " ".join(str(error).split())
        raise SetupError(
            f"{flag} is {source}, which is not a file here, and could not be downloaded: {cause}"
        ) from error
