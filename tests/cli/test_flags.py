import argparse

import pytest

from harness.cluster import clean_environment
from inkmill.cli import wiring
from inkmill.cli.flags import SECTIONS, add_settings, flag, read_settings
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Limits


@pytest.fixture
def read(monkeypatch):
    def read(*words, **variables):
        monkeypatch.setattr("os.environ", clean_environment() | variables)
        add_settings(parser := argparse.ArgumentParser(), SECTIONS)
        return read_settings(parser.parse_args(words))

    return read


def test_a_flag_beats_its_variable_which_beats_the_plain_one(read):
    assert read(PORT="1", INKMILL_PORT="").port == 1
    assert read(PORT="1", INKMILL_PORT="2").port == 2
    assert read("--port=3", PORT="1", INKMILL_PORT="2").port == 3
    assert read("--redis-url=redis://a", REDIS_URL="redis://b").redis_url.get_secret_value() == "redis://a"


def test_settings_survive_the_trip_to_a_child_process(read):
    words = [
        "--api-key",
        "key\n",
        "--offload",
        "--image-retention-seconds=forever",
        "--data=here",
        "--port=9",
    ]
    settings = read(*words, REDIS_URL="redis://a", INKMILL_MAX_N="3")
    assert read(**settings.as_environment()) == settings
    assert settings.api_key.get_secret_value() == "key"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--max-images=11"], r"--max-images \(or INKMILL_MAX_IMAGES\) should be less than or equal to 10"),
        (["--port=http"], "--port"),
        (["--grace-seconds=nan"], "--grace-seconds"),
        (["--webhook-secret=hunter2"], "whsec_"),
        (["--cdn-url=cdn.invalid"], "https://"),
        (["--no-auth", "--api-key=hunter2"], "contradict"),
        (["--moderation-api-key=hunter2\u200b"], "--moderation-api-key.*ASCII"),
    ],
)
def test_a_bad_setting_is_named_and_never_quoted(read, words, complaint):
    with pytest.raises(Misconfigured, match=complaint) as refusal:
        read(*words)
    assert "hunter2" not in str(refusal.value)


def test_every_limit_and_engine_option_is_a_setting_with_the_same_default(read):
    settings = read("--model=sandbox")
    assert wiring.open_model(settings).limits == Limits()
    assert wiring.engine_options(settings) == EngineOptions(model_name="sandbox")
    assert wiring.engine_options(read("--keep-bf16", "a, b")).keep_bf16 == ("a", "b")


def test_a_models_name_is_its_id_or_its_folders_name(tmp_path):
    assert wiring.model_name(Settings(model="owner/name")) == "owner/name"
    assert wiring.model_name(Settings(model=f"{tmp_path}/")) == tmp_path.name


@pytest.mark.parametrize(
    "name", ["models", "more_models", "device", "keep_bf16", "cors_origins", "allow_private_hosts"]
)
def test_a_repeated_list_adds_up_and_still_beats_its_variable(read, name):
    words = (f"{flag(name)}=x://a,x://b", f"{flag(name)}=x://c")
    assert getattr(read(*words, **{f"INKMILL_{name.upper()}": "x://d"}), name) == "x://a,x://b,x://c"
