import pytest
from openai import OpenAI

from harness.cluster import Cluster
from harness.omni import Omni
from tests.pipeline.forwarded.models import MODELS


@pytest.fixture(scope="package")
def omni():
    server = Omni(*(source for _, source in MODELS.values()), two_stage=[MODELS["hunyuan"][1]]).start()
    yield server
    server.stop()


@pytest.fixture(scope="package")
def front(tmp_path_factory, omni):
    """One API and one Redis, with a worker for each of MODELS in front of the stand-in."""
    declared = ",".join(f"{name}={family}:{source}" for name, (family, source) in MODELS.items())
    with Cluster(tmp_path_factory.mktemp("front"), more_models=declared, lease_seconds=4) as cluster:
        cluster.start_api()
        for name, (family, source) in MODELS.items():
            cluster.start_worker(
                family=family,
                model=source,
                model_name=name,
                upstream=omni.url,
                upstream_api_key="upstream-key",
            )
        yield cluster


@pytest.fixture(scope="package")
def openai(front):
    with front.client(None) as http:
        yield OpenAI(base_url=f"{front.url}/v1", api_key=front.key, http_client=http, max_retries=0)
