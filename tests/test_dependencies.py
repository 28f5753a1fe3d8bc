import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from harness.commands import ROOT

# Torch brings these where they can run, in the versions that it needs.
WITH_TORCH = {"triton", "cuda"}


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
    return names - sys.stdlib_module_names - WITH_TORCH - {"inkmill"}


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(normal, project["dependencies"] + project["optional-dependencies"]["compare"]))
    providers = packages_distributions()
    names = imported(["api", "cli", "client", "infra", "pipeline", "worker"])
    assert {name for name in names if not declared & set(map(normal, providers.get(name, [name])))} == set()
