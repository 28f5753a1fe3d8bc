import itertools
from urllib.parse import urlsplit

import pytest

from harness.ports import free_port
from inkmill.cli.up.embedded_redis import DURABLE
from tests.deploy.files import image, manifests
from tests.deploy.settings import settings_from

PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def pod(role):
    return manifests()["Deployment", f"inkmill-{role}"]["spec"]["template"]["spec"]


def container(role):
    return pod(role)["containers"][0]


def settings_of(role):
    shared = manifests()["ConfigMap", container(role)["envFrom"][0]["configMapRef"]["name"]]["data"]
    own = {variable["name"]: variable.get("value", "a secret") for variable in container(role)["env"]}
    return settings_from(image(role)[0] | shared | own)


def scaler():
    return manifests()["ScaledObject", "inkmill-worker"]["spec"]


@pytest.mark.parametrize(("role", "setting"), [("api", "port"), ("worker", "health_port")])
def test_probes_go_to_the_port_that_the_process_opens(role, setting):
    ports = {port["name"]: port["containerPort"] for port in container(role)["ports"]}
    probed = {ports[container(role)[probe]["httpGet"]["port"]] for probe in PROBES}
    assert probed == {getattr(settings_of(role), setting)}


@pytest.mark.parametrize("role", ["api", "worker"])
def test_whatever_a_process_caches_lands_on_the_shared_volume(role):
    claims = {volume["name"]: volume.get("persistentVolumeClaim") for volume in pod(role)["volumes"]}
    (mount,) = (mount for mount in container(role)["volumeMounts"] if claims[mount["name"]])
    claim = manifests()["PersistentVolumeClaim", claims[mount["name"]]["claimName"]]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    for name in ("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"):
        assert image(role)[0][name].startswith(mount["mountPath"])


def test_the_grace_period_covers_the_longest_job_at_a_second_a_pass():
    worker = settings_of("worker")
    passes = 2 * settings_of("api").max_n * settings_of("api").max_steps
    assert passes <= worker.grace_seconds < pod("worker")["terminationGracePeriodSeconds"]


def test_the_data_is_migrated_with_the_apis_image_and_settings_before_an_api_starts():
    [step], api = pod("api")["initContainers"], container("api")
    assert step["args"] == ["migrate"]
    for part in ("image", "envFrom", "volumeMounts", "securityContext"):
        assert step[part] == api[part]
    assert step["env"] == [each for each in api["env"] if each["name"] == "INKMILL_REDIS_URL"]


def test_redis_is_durable():
    redis = manifests()["StatefulSet", "redis"]["spec"]["template"]["spec"]["containers"][0]
    assert set(zip(DURABLE[::2], DURABLE[1::2], strict=True)) <= set(itertools.pairwise(redis["args"]))


def test_the_autoscaler_calls_the_api_service_with_the_key_that_the_api_holds():
    (trigger,) = scaler()["triggers"]
    name, namespace, _ = urlsplit(trigger["metadata"]["url"]).hostname.split(".")
    service = manifests()["Service", name]
    (token,) = manifests()["TriggerAuthentication", trigger["authenticationRef"]["name"]]["spec"][
        "secretTargetRef"
    ]
    (key,) = (variable for variable in container("api")["env"] if variable["name"] == "INKMILL_API_KEY")

    assert (service["metadata"]["namespace"], service["spec"]["ports"][0]["port"]) == (namespace, 80)
    assert token == {"parameter": "token", **key["valueFrom"]["secretKeyRef"]}
    assert "replicas" not in manifests()["Deployment", scaler()["scaleTargetRef"]["name"]]["spec"]


def test_a_fleet_goes_from_zero_to_one_and_back_by_the_routes_that_the_manifests_name(cluster):
    metadata = scaler()["triggers"][0]["metadata"]

    def desired_workers():
        value = cluster.http.get(urlsplit(metadata["url"]).path).raise_for_status().json()
        for step in metadata["valueLocation"].split("."):
            value = next(iter(value.values())) if step == "*" else value[step]
        return value

    def probed(role, port):
        with cluster.client(None) as kubelet:
            paths = (container(role)[probe]["httpGet"]["path"] for probe in PROBES)
            return {kubelet.get(f"http://127.0.0.1:{port}{path}").status_code for path in paths}

    cluster.start_api()
    assert probed("api", cluster.port) == {200}
    assert desired_workers() == scaler()["minReplicaCount"] == 0
    job = cluster.submit()
    assert desired_workers() == 1
    cluster.start_worker(health_port=(port := free_port()))
    assert probed("worker", port) == {200}
    cluster.finish(job)
    assert desired_workers() == 0
