"""A model's engine in this process, with no queue around it: for a notebook, a script or a benchmark."""

import io
from collections.abc import Mapping
from dataclasses import fields
from itertools import accumulate
from pathlib import Path
from typing import Any
from warnings import warn

from PIL import Image
from pydantic import JsonValue

from inkmill.pipeline import catalog
from inkmill.pipeline.engine import Artifact, Engine, EngineOptions, Task
from inkmill.pipeline.errors import InputError, SetupError
from inkmill.pipeline.family import Attachment, Limits, Model, NativeModel, Plan
from inkmill.pipeline.lora.store import LinkedFolder, StoredLoras

_FILE = "file"  # It stands in a request for a file that is given beside it.


class Pipeline:
    """`generate` is all that most callers need. The other methods are its stages, for timing and batching."""

    def __init__(self, model: NativeModel, engine: Engine) -> None:
        self.model = model
        self.engine = engine

    def generate(self, prompt: str, **input: Any) -> list[Any]:
        """Run one job, with the fields of the service's `input`, and give its outputs.

        A picture comes as a PIL image, a text answer as a string, and speech as the bytes of its file. Where
        a field takes a file, give a path, bytes or a PIL image. Raises InputError and GenerationError.
        """
        task = self.start(prompt, **input)
        return [_opened(artifact) for artifact in self.finish(task)]

    def prepare(self, prompt: str, *, owner: str = "", **input: Any) -> Task:
        """Check a job and do its work on the host. What the service would warn of is a Python warning."""
        plan, files = plan_job(self.model, prompt, input)
        for warning in plan.warnings:
            warn(warning, InputWarning, stacklevel=4)
        return self.engine.prepare(plan.input, files, owner=owner, indexes=range(plan.outputs))

    def start(self, prompt: str, **input: Any) -> Task:
        task = self.prepare(prompt, **input)
        try:
            self.engine.start(task)
        except BaseException:
            self.engine.release(task)
            raise
        return task

    def run(self, *tasks: Task) -> None:
        """Step started tasks together to their ends, in batches that are no larger than a worker's."""
        while waiting := [sample for task in tasks for sample in task.samples if sample.step < sample.steps]:
            totals = accumulate(sample.tokens for sample in waiting)
            count = sum(total <= self.engine.token_budget for total in totals)
            self.engine.step(waiting[: max(1, count)])

    def finish(self, *tasks: Task) -> list[Artifact]:
        """Run the tasks, give every output's file, and free all that they hold."""
        try:
            self.run(*tasks)
            return [self.engine.finish(sample).encode() for task in tasks for sample in task.samples]
        finally:
            for task in tasks:
                self.engine.release(task)


class InputWarning(UserWarning):
    """A field was changed, or has no effect."""


def plan_job(model: Model, prompt: str, input: Mapping[str, Any]) -> tuple[Plan, list[bytes]]:
    """Check a job as the API would, and give its files with it. The model need not be loaded."""
    request: dict[str, JsonValue] = {"prompt": prompt, **input}
    files = []
    for name in getattr(model, "file_fields", ()):
        given = input.get(name)
        if isinstance(given, list | tuple):
            files += [_read(each, f"input.{name}[{index}]") for index, each in enumerate(given)]
            request[name] = [_FILE] * len(given)
        elif given is not None:
            files.append(_read(given, f"input.{name}"))
            request[name] = _FILE
    return model.plan(model.parse(request), [Attachment(data, _FILE) for data in files]), files


def open_pipeline(model: str | Path, options: dict[str, Any]) -> Pipeline:
    """See `inkmill.pipeline.load`."""
    own = ("family", "revision", "loras")
    known = [*own, *(field.name for field in (*fields(EngineOptions), *fields(Limits)))]
    unknown = [name for name in options if name not in known]
    if unknown:
        raise SetupError(f"{unknown[0]} is not an option. The options are {', '.join(dict.fromkeys(known))}.")
    family, revision, loras = (options.get(name) for name in own)
    if isinstance(loras, str | Path):
        loras = StoredLoras(LinkedFolder(loras))
    opener = catalog.find_family(family) if family else catalog.open_model
    opened = opener(str(model), revision, Limits(**_among(Limits, options)), loras)
    if not isinstance(opened, NativeModel):
        raise SetupError(f"The family {opened.family} runs on another server, so it cannot be loaded here.")
    chosen: dict[str, Any] = {
        "model_name": Path(model).name if Path(model).is_dir() else str(model)
    } | _among(EngineOptions, options)
    if isinstance(chosen.get("keep_bf16"), str):
        chosen["keep_bf16"] = tuple(pattern.strip() for pattern in chosen["keep_bf16"].split(","))
    return Pipeline(opened, opened.load(EngineOptions(**chosen)))


def _among(kind: type[Limits | EngineOptions], options: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: options[field.name] for field in fields(kind) if field.name in options}


def _read(file: str | Path | bytes | Image.Image, param: str) -> bytes:
    if isinstance(file, bytes):
        return file
    if isinstance(file, Image.Image):
        saved = io.BytesIO()
        file.save(saved, "PNG" if file.mode != "CMYK" else "TIFF", compress_level=1, exif=file.getexif())
        return saved.getvalue()
    try:
        return Path(file).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{param} cannot be read: {error}", param=param) from None


def _opened(artifact: Artifact) -> Image.Image | str | bytes:
    if artifact.content_type.startswith("image/"):
        image = Image.open(io.BytesIO(artifact.data))
        image.info["seed"] = artifact.seed
        return image
    return artifact.data.decode() if artifact.content_type.startswith("text/") else artifact.data
