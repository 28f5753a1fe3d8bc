import re

import pytest

from harness.servers import SEAWEEDFS_VERSION
from inkmill.cli.up.embedded_redis import DURABLE, PINNED_VERSION
from tests.deploy.files import compose, image
from tests.deploy.settings import settings_from


@pytest.fixture(scope="module")
def services():
    return compose()


def settings_of(service):
    return settings_from(image(service["build"]["target"])[0] | service["environment"])


def test_the_api_and_the_worker_share_a_model_a_queue_and_a_store(services):
    api, worker = (settings_of(services[name]) for name in ("api", "worker"))
    assert (api.model, api.redis_url, api.store) == (worker.model, worker.redis_url, worker.store)


@pytest.mark.parametrize("overlays", [(), ("compose.cpu.yaml",)])
def test_the_data_is_migrated_with_the_apis_settings_before_either_process_starts(overlays):
    services = compose(*overlays)
    step, api = (settings_of(services[name]) for name in ("migrate", "api"))
    assert (step.model, step.redis_url, step.store) == (api.model, api.redis_url, api.store)
    assert (services["migrate"]["build"], services["migrate"]["command"]) == (
        services["api"]["build"],
        ["migrate"],
    )
    for name in ("api", "worker"):
        assert services[name]["depends_on"]["migrate"]["condition"] == "service_completed_successfully"


def test_ports_and_health_checks_are_where_the_processes_listen(services):
    api, worker = services["api"], services["worker"]
    assert [port["target"] for port in api["ports"]] == [settings_of(api).port]
    assert f":{settings_of(api).port}/readyz" in api["healthcheck"]["test"][-1]
    assert f":{settings_of(worker).health_port}/readyz" in worker["healthcheck"]["test"][-1]
    assert (
        settings_of(api).store_public_url == f"http://localhost:{services['store']['ports'][0]['published']}"
    )


def test_a_worker_is_given_longer_to_stop_than_it_takes(services):
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", services["worker"]["stop_grace_period"]).groups()
    assert 60 * int(minutes) + int(seconds) > settings_of(services["worker"]).grace_seconds


def test_redis_and_the_store_are_the_tested_versions_and_redis_is_durable(services):
    assert services["redis"]["command"] == ["redis-server", *DURABLE]
    assert PINNED_VERSION.startswith(services["redis"]["image"].removeprefix("redis:"))
    assert services["store"]["image"].endswith(f":{SEAWEEDFS_VERSION}")


def test_nothing_is_published_beyond_loopback_unless_asked(services):
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}


def test_it_refuses_to_start_without_an_api_key():
    with pytest.raises(AssertionError, match="INKMILL_API_KEY"):
        compose(variables={"STORE_SECRET_KEY": "secret"})


def test_the_cpu_file_serves_the_sandbox_and_asks_for_no_gpu():
    services = compose("compose.cpu.yaml")
    assert {settings_of(services[name]).model for name in ("api", "worker")} == {"sandbox"}
    assert settings_of(services["worker"]).device == "cpu"
    assert "deploy" not in services["worker"]
