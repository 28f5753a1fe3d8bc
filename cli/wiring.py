"""Makes, from the settings, the parts that `api`, `worker`, `up` and `keys` have in common."""

import re
from collections.abc import Callable, Container
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from inkmill.api.loras import ServedLoras
from inkmill.cli.up.embedded_redis import EmbeddedRedis
from inkmill.infra.errors import Misconfigured
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import comma_separated
from inkmill.infra.store import open_store
from inkmill.pipeline import catalog
from inkmill.pipeline.checkpoint import SANDBOX
from inkmill.pipeline.diffusion.model import PictureModel
from inkmill.pipeline.diffusion.request.calibration_store import Calibrations
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Limits, Model, NativeModel
from inkmill.pipeline.forwarded.model import Forwardable
from inkmill.pipeline.weights.files import PARTS

Result = TypeVar("Result")

_DECLARATION = re.compile(r"(?:(?P<name>[^=:]+?)\s*=\s*)?(?P<family>[^=:]+?)(?:\s*:\s*(?P<source>.+))?")


def model_source(settings: Settings) -> str:
    """`--model`, spelt so that another process would find the same."""
    source = settings.model or catalog.usual_model(settings.family or catalog.DEFAULT_FAMILY)
    folder = Path(source).expanduser()
    return (
        str(folder.absolute()) if source != SANDBOX and not settings.upstream and folder.is_dir() else source
    )


def model_name(settings: Settings) -> str:
    return settings.model_name or _usual_name(model_source(settings))


def open_family(settings: Settings, family: str | None, source: str, revision: str | None) -> Model:
    """With no `family`, the checkpoint's own configuration says which it is."""
    limits = Limits(**{field.name: getattr(settings, field.name) for field in fields(Limits)})
    loras = ServedLoras(settings)
    opener = catalog.find_family(family) if family else catalog.open_model
    model = opener(source, revision, limits, loras)
    if isinstance(model, PictureModel):
        # The single files are those of --model, and no other model has them.
        is_own = family == settings.family and source == model_source(settings)
        options = engine_options(settings) if is_own else EngineOptions()
        model.calibrations = Calibrations(open_store(settings), loras, options)
    return model


def open_model(settings: Settings) -> Model:
    return open_family(settings, settings.family, model_source(settings), settings.revision)


def open_worker_model(settings: Settings) -> Model:
    """The model, if a worker with these settings can run it."""
    if settings.upstream and not settings.family:
        raise Misconfigured("--upstream needs --family, such as openai-image.")
    model = open_model(settings)
    if isinstance(model, Forwardable) and not settings.upstream and not isinstance(model, NativeModel):
        raise Misconfigured(
            f"The family {model.family} runs on another server. Give its URL with --upstream."
        )
    if settings.upstream and not isinstance(model, Forwardable):
        raise Misconfigured(f"The family {model.family} runs in the worker, and takes no --upstream.")
    if settings.upstream and (settings.transformer or settings.text_encoder or settings.vae):
        raise Misconfigured(
            "With --upstream no weights are loaded here. Leave out --transformer, --text-encoder and --vae."
        )
    return model


def each_model(settings: Settings) -> list[Settings]:
    """For each of `--models`, the settings of a worker with that model alone. With none, these settings."""
    return _each_alone(settings, "--models", settings.models) or [settings]


def each_more_model(settings: Settings) -> list[Settings]:
    """For each of `--more-models`, these settings with that model in the place of `--model`."""
    common = settings.model_copy(update=dict.fromkeys([*PARTS, "revision", "upstream"]))
    taken = set(map(model_name, each_model(settings)))
    return _each_alone(common, "--more-models", settings.more_models, taken)


def try_each_model(
    settings: Settings, attempt: Callable[[Settings], Result]
) -> tuple[dict[str, Result], dict[str, str]]:
    """What `attempt` gives for each model, and why it failed for the rest. Raises SetupError if all fail."""
    if not settings.models:
        return {model_name(settings): attempt(settings)}, {}
    results = {}
    faults = {}
    for own in each_model(settings):
        try:
            results[model_name(own)] = attempt(own)
        except SetupError as error:
            faults[model_name(own)] = str(error)
    if not results:
        raise SetupError(" ".join(f"{name}: {fault}" for name, fault in faults.items()))
    return results, faults


def shared_options(model: Model, settings: Settings) -> EngineOptions:
    """Among several models, the options that are for pictures leave the others alone."""
    options = engine_options(settings)
    if isinstance(model, PictureModel):
        return options
    return EngineOptions(
        model_name=options.model_name,
        device=options.device,
        precision=options.precision if options.precision in ("bf16", "fp32") else None,
        kernels=options.kernels,
        cache_gib=options.cache_gib,
        memory_gib=options.memory_gib,
    )


def open_models(settings: Settings) -> dict[str, Model]:
    """All that the operator has declared, by name, with `--model` or `--models` first."""
    return {model_name(own): open_model(own) for own in each_model(settings)} | open_more_models(settings)


def open_more_models(settings: Settings) -> dict[str, Model]:
    return {model_name(own): open_model(own) for own in each_more_model(settings)}


def _each_alone(
    settings: Settings, flag: str, declarations: str, taken: Container[str] = ()
) -> list[Settings]:
    each: dict[str, Settings] = {}
    for declaration in comma_separated(declarations):
        parts = _DECLARATION.fullmatch(declaration)
        if not parts or (parts["source"] and "/" in parts["family"]):
            raise Misconfigured(
                f"{flag} has {declaration}, which is not [NAME=]FAMILY[:MODEL] or [NAME=]MODEL."
            )
        if not parts["source"] and _is_source(parts["family"]):
            family, source = None, parts["family"]  # Its checkpoint says which family it is of.
        else:
            family = parts["family"]
            catalog.find_family(family)  # A misspelt one stops the start, whatever the others are.
            source = parts["source"] or catalog.usual_model(family)
        if (name := parts["name"] or _usual_name(source)) in each or name in taken:
            raise Misconfigured(f"Two models are called {name}. In {flag}, give each its own NAME=.")
        own = {"model_name": name, "family": family, "model": source, "models": ""}
        each[name] = settings.model_copy(update=own)
    return list(each.values())


def _is_source(word: str) -> bool:
    """A family's name means the family, even beside a folder of that name."""
    return (word == SANDBOX or "/" in word or Path(word).is_dir()) and not catalog.has_family(word)


def engine_options(settings: Settings) -> EngineOptions:
    """Each option is the setting of the same name."""
    names = {field.name for field in fields(EngineOptions)} - {"model_named"}
    options = {name: getattr(settings, name) for name in names}
    options.update(model_name=model_name(settings), keep_bf16=comma_separated(settings.keep_bf16))
    return EngineOptions(**options, model_named=bool(settings.model))


def open_database(settings: Settings) -> Database:
    """The Redis that was given, or else the one that a running `inkmill up` embeds."""
    if settings.redis_url:
        return Database(
            settings.redis_url.get_secret_value(),
            settings.redis_replicas,
            accept_loss=settings.accept_redis_loss,
        )
    if (embedded := EmbeddedRedis(settings.data)).running():
        return Database(embedded.url)
    raise Misconfigured(
        f"There is no Redis: give --redis-url (or REDIS_URL), or start `inkmill up` on {settings.data}."
    )


def _usual_name(source: str) -> str:
    folder = Path(source).expanduser()
    return folder.resolve().name if folder.is_dir() else source
