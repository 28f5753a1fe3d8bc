"""Agreement with diffusers, through the HTTP API, by the command that operators run."""

import re

import pytest

from harness.cluster import Cluster
from harness.full_size import picture
from harness.small_checkpoint import difference
from inkmill.cli.main import main

CASES = [
    "plain",
    "guided",
    "non-square",
    "empty-prompt",
    "one-reference",
    "alpha-reference",
    "four-references",
]


def compare(capsys, *flags):
    status = main(["compare", "--device", "cpu", "--steps", "4", *map(str, flags)])
    rows = re.findall(r"^(\S+) +([\d.]+) +\d+ +(?:ok|DIFFERS)$", capsys.readouterr().out, re.MULTILINE)
    assert [name for name, _ in rows] == CASES
    return status, [float(mean) for _, mean in rows]


def test_the_base_layout_matches_diffusers_and_another_checkpoint_does_not(
    checkpoint, turbo, tmp_path, capsys, monkeypatch
):
    with Cluster(tmp_path, model=checkpoint) as cluster:
        cluster.start_api()
        cluster.start_worker()
        monkeypatch.setenv("INKMILL_API_KEY", cluster.key)
        status, means = compare(capsys, "--model", checkpoint, "--url", cluster.url, "-o", tmp_path / "out")
        assert status == 0
        assert max(means) < 0.05
        assert len(list((tmp_path / "out").glob("*.png"))) == 2 * len(CASES)
        status, means = compare(capsys, "--model", turbo, "--url", cluster.url)
        assert status == 1
        assert min(means) > 5


def test_a_turbo_layout_of_other_dimensions_matches_on_a_private_service(turbo, capsys):
    status, means = compare(capsys, "--model", turbo)
    assert status == 0
    assert max(means) < 0.05


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"prompt": "a red kite"}, {"prompt": "a red kate"}),
        ({"negative_prompt": "a", "true_cfg_scale": 4}, {"negative_prompt": "b", "true_cfg_scale": 4}),
        ({"files": [picture(1, 64, 64)]}, {"files": [picture(2, 64, 64, alpha=True)]}),
        (
            {"files": [picture(1, 64, 64), picture(2, 64, 64, alpha=True)]},
            {"files": [picture(2, 64, 64, alpha=True), picture(1, 64, 64)]},
        ),
    ],
    ids=["one letter", "the negative prompt", "the reference", "the references' order"],
)
def test_the_checkpoint_is_sensitive_enough_to_show_a_small_mistake(bench, first, second):
    assert difference(bench.draw(**first), bench.draw(**second)) > 5
