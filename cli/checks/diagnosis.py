"""The checks that `inkmill doctor` makes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import httpx

from inkmill.api.loras import open_loras
from inkmill.cli.checks.sharing import Need, describe_sharing
from inkmill.cli.up.embedded_redis import EmbeddedRedis
from inkmill.cli.wiring import (
    each_model,
    each_more_model,
    engine_options,
    model_name,
    model_source,
    open_database,
    open_model,
    open_worker_model,
    shared_options,
)
from inkmill.infra.errors import Misconfigured, Unavailable
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import comma_separated
from inkmill.infra.store import open_store
from inkmill.infra.store.checks import check_link, check_rights
from inkmill.infra.store.installation import Installation
from inkmill.pipeline.declared import DeclaredModel
from inkmill.pipeline.device.gpus import chosen_gpu, gib, gpus, host_budget_bytes
from inkmill.pipeline.device.preflight import TorchBuild, check_machine
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Model, ModelWithKernels, NativeModel
from inkmill.pipeline.forwarded.model import Forwardable
from inkmill.pipeline.forwarded.upstream import Upstream
from inkmill.pipeline.weights.files import check_local_files, check_weights_in

Answer = TypeVar("Answer")


class _NotChecked(Exception):
    """Raised by a check that has nothing to try, which does not count as a fault."""


class Doctor:
    """Runs the checks. Each is a method that returns what it found, or raises what is wrong."""

    def __init__(self, settings: Settings, shares: bool = False) -> None:
        self._settings = settings
        self._shares = shares
        self.faults: list[str] = []
        self.unchecked_models: list[str] = []

    def examine(self, subject: str, check: Callable[[], str]) -> bool:
        """Print one line, and say whether the check passed."""
        try:
            verdict, finding = "ok", check()
        except _NotChecked as reason:
            verdict, finding = "skipped", str(reason)
        except Unavailable as outage:
            verdict, finding = "FAILED", outage.cause or str(outage)
        except (Misconfigured, SetupError) as error:
            verdict, finding = "FAILED", str(error)
        except Exception as error:  # A driver or a compiler can raise anything.
            verdict, finding = "FAILED", f"{type(error).__name__}: {error}"
        print(f"{verdict:<8}{subject:<10}{finding}", flush=True)
        if verdict == "FAILED":
            self.faults.append(subject)
        return verdict == "ok"

    def examine_shared(self) -> None:
        """Check each of `--models`, and then how they share the device."""
        doctors = [Doctor(own, shares=True) for own in each_model(self._settings)]
        usable = self.examine("machine", Doctor(doctors[0]._settings).machine)
        sound = []
        for doctor in doctors:
            if doctor.examine("model", doctor.model_fits) and usable:
                doctor.examine("kernels", doctor.kernels)
                if doctor.examine("job", doctor.job):
                    sound.append(doctor)
            self.faults += [f"{subject} ({model_name(doctor._settings)})" for subject in doctor.faults]
        if len(sound) > 1:
            self.examine("sharing", partial(self._sharing, sound))

    def examine_others(self) -> None:
        for own in each_more_model(self._settings):
            doctor = Doctor(own)
            is_sound = doctor.examine("others", doctor.other_model)
            if doctor.faults:
                self.faults.append(f"others ({model_name(own)})")
            elif not is_sound:
                self.unchecked_models.append(model_name(own))

    def _sharing(self, doctors: Sequence["Doctor"]) -> str:
        options = doctors[0]._options[0]
        gpu = chosen_gpu(options.device)
        budget_bytes = gpu.memory_bytes if gpu else host_budget_bytes()
        if options.memory_gib:
            budget_bytes = min(budget_bytes, int(options.memory_gib * 2**30))
        needs = {}
        for doctor in doctors:
            own = doctor._options[0]
            if not gpu:
                own = replace(own, precision=own.precision or "fp32")
            needs[model_name(doctor._settings)] = Need.of(doctor._model, own)
        return describe_sharing(needs, budget_bytes)

    def machine(self) -> str:
        for options in self._options:
            check_machine(options)
            if options.device not in (None, "cpu") and not chosen_gpu(options.device):
                raise SetupError(f"--device is {options.device}, but this machine has no such GPU.")
        found = ", ".join(f"{gpu.name} ({gib(gpu.memory_bytes)})" for gpu in gpus())
        return f"{found or 'No GPU'}, with torch {TorchBuild.installed().version}."

    def model_fits(self) -> str:
        assert isinstance(self._model, NativeModel)
        for options in self._options:
            self._model.check_device(options)
        check_local_files(self._options[0])
        return f"{model_name(self._settings)} is of the family {self._model.family}, and its tokenizer works."

    def other_model(self) -> str:
        """One of `--more-models`. Its workers may be elsewhere, so this leaves the device alone."""
        name, source = model_name(self._settings), model_source(self._settings)
        try:
            model = open_model(self._settings)
        except SetupError as error:
            raise SetupError(f"{name}: {error} The API would not start.") from None
        architecture = getattr(model, "architecture", None)
        if not isinstance(model, NativeModel) or getattr(architecture, "is_undated", False):
            raise _NotChecked(f"{name} runs on another server, which `inkmill doctor --upstream` checks.")
        is_here = Path(source).is_dir()
        try:
            if isinstance(model, DeclaredModel):
                model.check_tokenizer()
            if is_here:
                check_weights_in(Path(source))
        except SetupError as error:
            if is_here or not isinstance(model, Forwardable):
                raise SetupError(f"{name}: {error}") from None
            raise _NotChecked(
                f"{name}: {error} The API will take its jobs all the same, for a worker that has the model."
            ) from None
        return (
            f"The API can take jobs for {name}. Its weights were not loaded: run doctor where its worker is."
        )

    def job(self) -> str:
        from inkmill.cli.checks.trial_job import run_trial_job

        assert isinstance(self._model, NativeModel)
        source = model_source(self._settings)
        trials = self._options
        if self._shares:  # On a shared CPU, --memory-gib bounds the weights and not the jobs.
            trials = [each if chosen_gpu(each.device) else replace(each, memory_gib=None) for each in trials]
        return " ".join(run_trial_job(self._model, source, options) for options in trials)

    def kernels(self) -> str:
        on_gpus = [options for options in self._options if chosen_gpu(options.device)]
        if not on_gpus:
            raise _NotChecked("A CPU runs the plain kernels.")
        if not isinstance(self._model, ModelWithKernels):
            raise _NotChecked("This family has no trial of its kernels.")
        return " ".join(map(self._model.try_kernels, on_gpus))

    def upstream(self) -> str:
        settings = self._settings
        key = settings.upstream_api_key.get_secret_value() if settings.upstream_api_key else None
        source = model_source(settings)
        upstream = Upstream(
            settings.upstream or "",
            source,
            api_key=key,
            timeout_seconds=10,
            max_reply_bytes=settings.upstream_max_bytes,
        )
        if obstacle := asyncio.run(upstream.obstacle()):
            raise Misconfigured(obstacle)
        return f"It serves {source}, for the family {self._model.family}."

    def loras(self) -> str:
        return f"--loras holds {len(open_loras(self._settings).versions())}."

    def redis(self) -> str:
        if not self._settings.redis_url and not EmbeddedRedis(self._settings.data).running():
            raise _NotChecked("There is no --redis-url, so `inkmill up` will start one of its own.")
        warnings = self._ask_redis(Database.check)
        return " ".join(["Its version, settings and rights will do.", *warnings])

    def store(self) -> str:
        check_rights(open_store(self._settings))
        return "A file was written, read, listed and deleted."

    def pairing(self) -> str:
        store = open_store(self._settings)
        if self._ask_redis(
            lambda redis: Installation(redis, store, JobQueue(redis, self._settings)).verify()
        ):
            return "Redis and the store belong together."
        return "Redis and the store are both new."

    def links(self) -> str:
        settings = self._settings
        api_url = f"http://127.0.0.1:{settings.port}"
        secret = ""
        if not (settings.store or "").lower().startswith("s3://"):
            try:
                secret = self._ask_redis(lambda redis: redis.shared("link_secret")) or ""
                httpx.get(f"{settings.store_public_url or api_url}/healthz", trust_env=False)
            except (Misconfigured, Unavailable, httpx.TransportError):
                secret = ""
            if not secret:
                raise _NotChecked(
                    f"An API serves a folder's links, and none of this Redis answers at {api_url}."
                )
        check_link(open_store(settings, secret), api_url)
        return "A signed link downloaded its file."

    @cached_property
    def _model(self) -> Model:
        return open_worker_model(self._settings)

    @cached_property
    def _options(self) -> list[EngineOptions]:
        """The engine's options for each device that `--device` lists."""
        options = engine_options(self._settings)
        if self._shares:
            options = shared_options(self._model, self._settings)
        return [replace(options, device=name) for name in comma_separated(options.device or "") or [None]]

    def _ask_redis(self, question: Callable[[Database], Awaitable[Answer]]) -> Answer:
        async def ask() -> Answer:
            database = open_database(self._settings)
            try:
                return await question(database)
            finally:
                await database.close()

        return asyncio.run(ask())
