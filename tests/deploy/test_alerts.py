import re
from contextlib import suppress

import httpx
import yaml

from harness.commands import running
from harness.ports import free_port
from harness.waiting import until
from inkmill.cli.up.conda import conda_program
from tests.deploy.files import DEPLOY

RULES = DEPLOY / "alerts.yaml"
PROMETHEUS_VERSION = "2.34.0"


def test_prometheus_takes_the_rules_and_notices_jobs_without_a_worker(cluster, tmp_path):
    cluster.start_api()
    cluster.submit()
    served = set(re.findall(r"^inkmill_\w+", cluster.http.get("/metrics").text, re.MULTILINE))
    assert set(re.findall(r"inkmill_\w+", RULES.read_text())) <= served

    scrape = {
        "job_name": "inkmill",
        "authorization": {"credentials": cluster.key},
        "static_configs": [{"targets": [f"127.0.0.1:{cluster.port}"]}],
    }
    intervals = {"scrape_interval": "1s", "evaluation_interval": "200ms"}
    configuration = {"global": intervals, "rule_files": [str(RULES)], "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    address = f"127.0.0.1:{free_port()}"
    command = [
        conda_program("prometheus", PROMETHEUS_VERSION, "prometheus"),
        f"--web.listen-address={address}",
    ]

    def rules_once_scraped():
        assert prometheus.exit_code() is None
        with suppress(httpx.HTTPError, IndexError):
            answer = httpx.get(f"http://{address}/api/v1/rules", trust_env=False).raise_for_status()
            rules = {rule["name"]: rule for rule in answer.json()["data"]["groups"][0]["rules"]}
            return rules["InkmillNoWorkers"]["alerts"] and not rules["InkmillDown"]["alerts"] and rules

    with running(command, None, tmp_path / "prometheus.log") as prometheus:
        rules = until(rules_once_scraped, 90)
    assert {rule["health"] for rule in rules.values()} == {"ok"}
    assert {name for name, rule in rules.items() if rule["alerts"]} <= {
        "InkmillNoWorkers",
        "InkmillFallingBehind",
    }
