"""The checks before any download, on a machine whose driver and build of torch are stood in for."""

import ctypes
import sysconfig
from types import SimpleNamespace

import pytest

from inkmill.pipeline.device import preflight
from inkmill.pipeline.device.preflight import TorchBuild, check_machine
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.errors import SetupError

CUDA_13 = TorchBuild("2.11.0", "13.0", None)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One with a compiler and Python's headers, both in `tmp_path`."""
    for name in ("gcc", "Python.h"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)

    def install(driver_version=13020, status=0, build=CUDA_13):
        library = SimpleNamespace(
            cuInit=lambda _: status,
            cuDriverGetVersion=lambda version: setattr(version._obj, "value", driver_version),
            cuGetErrorName=lambda _, name: setattr(name._obj, "value", b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        )
        monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
        monkeypatch.setattr(TorchBuild, "installed", lambda: build)

    return install


def test_the_build_of_torch_is_read_without_importing_it():
    import torch

    assert TorchBuild.installed() == TorchBuild(torch.__version__, torch.version.cuda, torch.version.hip)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"driver_version": 12040}, r"up to CUDA 12\.4, but torch 2\.11\.0 needs CUDA 13.*release 580"),
        ({"status": 803}, "does not start .CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"build": TorchBuild("2.11.0+cpu", None, None)}, "built without CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_an_error_and_never_a_silent_move_to_the_cpu(machine, state, message):
    machine(**state)
    with pytest.raises(SetupError, match=message):
        check_machine(EngineOptions())
    check_machine(EngineOptions(device="cpu"))


def test_an_older_minor_version_and_a_driver_with_no_gpu_are_no_fault(machine):
    machine(12020, build=TorchBuild("2.11.0", "12.8", None))
    check_machine(EngineOptions())
    machine(11000, status=100)
    check_machine(EngineOptions())


@pytest.mark.parametrize(("missing", "message"), [("gcc", "a C compiler"), ("Python.h", "Python's headers")])
def test_what_triton_lacks_is_named_unless_the_plain_kernels_are_chosen(machine, tmp_path, missing, message):
    machine()
    (tmp_path / missing).unlink()
    with pytest.raises(SetupError, match=message):
        check_machine(EngineOptions())
    check_machine(EngineOptions(kernels="plain"))


def test_rocm_is_never_taken_for_hopper(machine, monkeypatch, tmp_path):
    machine(status=100, build=TorchBuild("2.11.0+rocm7", None, "7.0"))
    monkeypatch.setattr(preflight, "_AMD_DRIVER", tmp_path)
    with pytest.raises(SetupError, match="ROCm 7"):
        check_machine(EngineOptions())
