import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement

from harness.commands import ROOT
from harness.release import RELEASES

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CLIENT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
EXTRAS = [line for extra in PROJECT["optional-dependencies"].values() for line in extra]
DECLARED = [Requirement(line) for line in PROJECT["dependencies"] + EXTRAS if not line.startswith("inkmill")]

# Torch brings these where they can run, in the versions that it needs.
WITH_TORCH = {"triton", "cuda"}
MAKERS_CLONE = "hunyuan_image_3"  # `compare --makers` runs it from a folder, under another Python.


def normal(name):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", name)[0]).lower()


def imported(folders):
    """Top-level names, but for those that only a type checker imports."""
    names = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        nodes = [ast.parse(path.read_text())]
        while nodes:
            node = nodes.pop()
            if isinstance(node, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.add(node.module.partition(".")[0])
            elif not (isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"):
                nodes += ast.iter_child_nodes(node)
    return names - sys.stdlib_module_names - WITH_TORCH - {"inkmill", MAKERS_CLONE}


def test_every_library_that_the_source_imports_is_declared():
    extras = PROJECT["optional-dependencies"]
    declared = set(map(normal, PROJECT["dependencies"] + extras["compare"] + extras["signing"]))
    providers = packages_distributions()
    names = imported(["api", "cli", "client", "infra", "pipeline", "worker"])
    assert {name for name in names if not declared & set(map(normal, providers.get(name, [name])))} == set()


def test_every_dependency_is_bounded_on_both_sides():
    operators = {each.name: {bound.operator for bound in each.specifier} for each in DECLARED}
    assert [name for name, found in operators.items() if found != {">=", "<"}] == []
    assert set(CLIENT["dependencies"]) <= set(PROJECT["dependencies"])


def test_the_lock_pins_every_dependency_within_its_bounds_and_names_no_registry():
    lines = [line for line in (ROOT / "requirements.lock").read_text().splitlines() if line[0] != "#"]
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^:/]+)?", line)] == []
    pins = [(normal(line), line.split()[0].partition("==")[2]) for line in lines]
    for declared in DECLARED:
        versions = [version for name, version in pins if name == normal(declared.name)]
        assert versions, f"Run bin/lock, for {declared}."
        assert all(version in declared.specifier for version in versions), f"Run bin/lock, for {declared}."


@pytest.mark.parametrize("release", RELEASES)
def test_every_library_that_a_release_needs_is_still_declared(release):
    """The upgrade's tests run each release here, and an old environment would hide what a new one lacks."""
    text = subprocess.check_output(["git", "show", f"{release}:pyproject.toml"], cwd=ROOT, text=True)
    needed = set(map(normal, tomllib.loads(text)["project"]["dependencies"]))
    assert needed - {normal(each.name) for each in DECLARED} == set()
