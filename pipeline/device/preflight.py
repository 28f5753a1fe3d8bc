"""Finds what would keep a GPU from working, before anything is downloaded. No torch here."""

import os
import runpy
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from inkmill.pipeline.device import gpus
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError

_AMD_DRIVER = Path("/dev/kfd")
_LEAST_DRIVER = {12: 525, 13: 580}  # NVIDIA's driver releases, by the major version of CUDA
_WITHOUT_GPU = "To run without it, pass --device cpu."


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    rocm: str | None

    @classmethod
    def installed(cls) -> "TorchBuild":
        """Read from the one file that says so, since importing torch takes seconds."""
        spec = find_spec("torch")
        assert spec is not None
        facts = runpy.run_path(str(Path(spec.origin or "").with_name("version.py")))
        return cls(facts["__version__"], facts.get("cuda"), facts.get("hip"))


def check_machine(options: EngineOptions) -> None:
    """Raise SetupError, with every cause and its remedy, if this machine's GPU cannot be used."""
    if faults := machine_faults(options):
        raise SetupError(" ".join(faults))


def machine_faults(options: EngineOptions) -> list[str]:
    """A machine with no GPU has none, since it runs on its CPU."""
    if options.device == "cpu":
        return []
    build = TorchBuild.installed()
    if build.rocm and _AMD_DRIVER.exists():
        if options.kernels == "plain":
            return []
        return [
            f"This torch is built for ROCm {build.rocm}, and the fast kernels are for NVIDIA's GPUs alone. "
            f"--kernels plain may work on an AMD GPU, but has never been tried on one. {_WITHOUT_GPU}"
        ]
    driver = gpus.driver()
    if driver is None:
        return []
    faults = [_driver_fault(driver, build)]
    if options.kernels != "plain" and options.precision != "fp32":
        faults += [_compiler_fault(), _headers_fault()]
    return [fault for fault in faults if fault]


def _driver_fault(driver: gpus.Driver, build: TorchBuild) -> str | None:
    if driver.error:
        return (
            f"NVIDIA's driver is installed, but does not start ({driver.error}). See what nvidia-smi says: "
            f"after an update of the driver, the machine needs a restart. {_WITHOUT_GPU}"
        )
    if not build.cuda:
        return (
            f"There is an NVIDIA GPU, but torch {build.version} is built without CUDA. "
            f"Install a build with CUDA. {_WITHOUT_GPU}"
        )
    # Within one major version of CUDA, a newer library runs on an older driver.
    needed = int(build.cuda.partition(".")[0])
    major, minor = driver.cuda
    if major >= needed:
        return None
    release = f" to release {_LEAST_DRIVER[needed]} or later" if needed in _LEAST_DRIVER else ""
    return (
        f"NVIDIA's driver goes up to CUDA {major}.{minor}, but torch {build.version} needs CUDA {needed}. "
        f"Update the driver{release}, or install a build of torch for CUDA {major}. {_WITHOUT_GPU}"
    )


def _compiler_fault() -> str | None:
    """Triton looks for the same programs, to build the code that launches its kernels."""
    chosen = os.environ.get("CC")
    if any(map(shutil.which, [chosen] if chosen else ["gcc", "clang"])):
        return None
    lack = f"CC is {chosen}, which is not a program" if chosen else "there is no gcc or clang"
    return (
        f"Triton needs a C compiler, and {lack}. "
        "Install one (apt install gcc libc6-dev), or pass --kernels plain, which is slower."
    )


def _headers_fault() -> str | None:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if header.is_file():
        return None
    return (
        f"Triton needs Python's headers, and there is no {header}. Install them "
        f"(apt install python{sysconfig.get_python_version()}-dev), or pass --kernels plain, which is slower."
    )
