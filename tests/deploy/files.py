"""The deployment files as their own tools read them. The tools are installed on first use."""

import json
import re
import subprocess
from functools import cache
from pathlib import Path

import yaml

from harness.cluster import clean_environment
from inkmill.cli.up.conda import conda_program

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "infra" / "deploy"
KUBERNETES_VERSION = "1.34.3"
COMPOSE_VERSION = "5.5.1"
SECRETS = {"INKMILL_API_KEY": "compose-operator-key", "STORE_SECRET_KEY": "compose-store-secret"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kubectl(*words, **options):
    return run(conda_program("kubernetes-client", KUBERNETES_VERSION, "kubectl"), *words, **options)


@cache
def manifests():
    """Kustomize's output, by kind and name."""
    documents = yaml.safe_load_all(kubectl("kustomize", DEPLOY / "kubernetes"))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def compose(*names, variables=SECRETS):
    """The services, merged and interpolated."""
    program = conda_program("docker-compose", COMPOSE_VERSION, "docker-compose")
    files = [f"--file={DEPLOY / name}" for name in ("compose.yaml", *names)]
    words = [*files, "--env-file=/dev/null", "config", "--format=json"]
    return json.loads(run(program, *words, env=clean_environment() | variables))["services"]


def stage(name):
    """A Dockerfile stage's instructions as (keyword, rest), after those of the stages that it builds on."""
    text = re.sub(r"(?m)^#.*\n", "", (DEPLOY / "Dockerfile").read_text()).replace("\\\n", "")
    found = re.search(rf"(?ms)^FROM (\S+) AS {name}\n(.*?)(?=^FROM|\Z)", text)
    parent, body = found.groups()
    own = [tuple(line.split(" ", 1)) for line in body.splitlines() if line]
    return own if ":" in parent else stage(parent) + own


def image(target):
    """The environment and the command line that a container of this target starts with."""
    instructions = stage(target)
    pairs = [
        pair.split("=", 1) for keyword, rest in instructions if keyword == "ENV" for pair in rest.split()
    ]
    last = dict(instructions)
    return dict(pairs), json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])
