"""The manual's links, paths and flags lead to things that exist."""

import re

import pytest

from harness.commands import ROOT
from inkmill.cli.flags import flag
from inkmill.infra.settings import Settings

MANUAL = sorted(ROOT.glob("docs/*.md"))
BESIDE_SCRIPTS = [*sorted(ROOT.glob("benchmarks/**/README.md")), ROOT / "training/README.md"]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *BESIDE_SCRIPTS]
FOLDERS = "api|benchmarks|bin|cli|client|harness|infra|pipeline|tests|training|worker"
OTHER_FLAGS = {"--appendonly", "--num-inference-steps"}  # Redis has the first, and a model brings the second.

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.is_file() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_every_source_path_exists(page):
    paths = re.findall(rf"`((?:{FOLDERS})/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_flag_is_declared_by_a_command():
    sources = [path for folder in ("cli", "benchmarks", "training") for path in (ROOT / folder).rglob("*.py")]
    code = "".join(path.read_text() for path in sources)
    declared = {*map(flag, Settings.model_fields), *re.findall(r'"(--[\w-]+)"', code), *OTHER_FLAGS}
    named = {name for page in PAGES for name in re.findall(r"`(--[\w-]+)", prose(page))}
    assert len(named) > 50
    assert named - declared == set()


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []
