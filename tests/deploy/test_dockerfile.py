import re
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement

from harness.cluster import clean_environment
from tests.deploy.files import DEPLOY, ROOT, image, run, stage

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PLAN_A_JOB = """
import sys
import inkmill.api.process, inkmill.cli.wiring
from inkmill.infra.settings import Settings
inkmill.cli.wiring.open_model(Settings(model="sandbox")).input_type.model_json_schema()
print(*sys.modules)
"""


@pytest.mark.parametrize("target", ["api", "worker"])
def test_each_image_runs_its_inkmill_command_unprivileged(target):
    assert image(target)[1] == ["inkmill", target]
    assert dict(stage(target))["USER"] == "10001"


@pytest.mark.parametrize("target", ["api", "worker"])
def test_each_image_installs_the_locked_versions(target):
    [install] = [script for _, script in stage(target) if f"-r /build/{target}.txt" in script]
    assert "-c /build/requirements.lock" in install
    assert "requirements.lock" in dict(stage("requirements"))["COPY"]
    assert "!requirements.lock" in (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines()


def test_the_api_image_leaves_out_torch_and_nothing_that_the_api_imports(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    script = dict(stage("requirements"))["RUN"]
    run("sh", "-c", re.sub("^python", sys.executable, script), cwd=tmp_path)
    api, worker = ((tmp_path / f"{name}.txt").read_text().splitlines() for name in ("api", "worker"))
    left_out = {Requirement(line).name for line in set(worker) - set(api)}
    modules = run(sys.executable, "-c", PLAN_A_JOB, cwd=tmp_path, env=clean_environment()).split()
    owners = packages_distributions()

    assert worker == PROJECT["project"]["dependencies"]
    assert left_out == {"torch"}
    assert left_out.isdisjoint(owner for module in modules for owner in owners.get(module, ()))


def test_the_build_context_holds_every_package():
    rules = (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines()
    assert {f"!{folder}" for folder in PROJECT["tool"]["setuptools"]["package-dir"].values()} <= set(rules)
