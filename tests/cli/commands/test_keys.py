import json

import pytest

from inkmill.cli.main import main


@pytest.fixture(params=["Redis", "INKMILL_URL"])
def keys(request, service, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("INKMILL_DATA", str(tmp_path / "local"))
    if request.param == "Redis":
        monkeypatch.setenv("INKMILL_REDIS_URL", service.redis.url)
    else:
        monkeypatch.setenv("INKMILL_URL", service.url)
        monkeypatch.setenv("INKMILL_API_KEY", service.key)
    yield lambda *words: (main(["keys", *words]), capsys.readouterr())
    assert not (tmp_path / "local").exists()


def test_a_key_is_printed_alone_stored_hashed_limited_and_revoked_at_once(keys, service):
    code, printed = keys("create", "the shop", "--max-waiting", "7", "--per-minute", "0")
    key = printed.out.removesuffix("\n")
    assert (code, key.isidentifier()) == (0, True)
    assert key[-48:] not in str(service.redis.client.hgetall("inkmill:2:keys")) + keys("list")[1].out
    [row] = [row for row in json.loads(keys("list", "--json")[1].out) if row["id"] in key]
    assert (row["max_waiting"], row["per_minute"], row["max_priority"]) == (7, None, "normal")

    with service.client(key) as http:
        assert http.get("/v1/jobs").status_code == 200
        assert keys("revoke", "the shop")[0] == 0
        refused = http.get("/v1/jobs")
    assert (refused.status_code, "revoked" in refused.text) == (401, True)


def test_revoking_needs_exactly_one_match(keys):
    twins = [keys("create", "twin")[1].out.strip() for _ in range(2)]
    code, printed = keys("revoke", "twin")
    assert (code, "Several keys" in printed.err) == (2, True)
    assert [keys("revoke", name)[0] for name in (twins[0], twins[1].split("_")[1], "twin")] == [0, 0, 2]


def test_a_flag_wins_over_the_variable_and_both_ways_list_the_same(service, capsys, monkeypatch):
    monkeypatch.setenv("INKMILL_URL", service.url)
    monkeypatch.setenv("INKMILL_API_KEY", service.create_key())
    assert (main(["keys", "list"]), "operators" in capsys.readouterr().err) == (1, True)
    listings = []
    for flags in (["--redis-url", service.redis.url], ["--url", service.url, "--api-key", service.key]):
        assert main(["keys", "list", "--json", *flags]) == 0
        listings.append(json.loads(capsys.readouterr().out))
    assert listings[0] == listings[1] != []
