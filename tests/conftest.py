import gc
import os
import signal

import pytest

from harness.cluster import Cluster
from harness.puppet import puppet_service
from harness.servers import RedisServer, S3Server
from inkmill.client import Client

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and every command that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # at the usual 700, collections take a sixth of the time of importing torch

# These take longest. They run first, so that no process is left with one of them when the others have ended.
LONG_FILES = (
    "tests/pipeline/kernels/",
    "tests/test_",
    "tests/pipeline/families/",
    "tests/api/console/",
    "tests/training/",
    "tests/worker/",
)
# `bin/test -m quick` runs these: the queue, the API with a real worker, the engine and the docs.
QUICK_FILES = (
    "tests/api/routes/test_jobs.py",
    "tests/infra/queue/test_jobs.py",
    "tests/pipeline/diffusion/runtime/test_engine.py",
    "tests/pipeline/pictures/test_write.py",
    "tests/test_docs.py",
    "tests/worker/native/test_scheduler.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(QUICK_FILES):
            item.add_marker(pytest.mark.quick)

    def place(item):
        return [not item.nodeid.startswith(start) for start in LONG_FILES]

    items.sort(key=place)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("seaweedfs")).start()
    yield server
    server.kill()


@pytest.fixture(scope="session")
def service(tmp_path_factory, s3):
    """Redis, S3, the API and one worker with `sandbox`. Tests share it, so leave it whole and idle."""
    with Cluster(tmp_path_factory.mktemp("service"), s3) as cluster:
        cluster.start_api()
        cluster.worker = cluster.start_worker()
        yield cluster


@pytest.fixture(scope="module")
def client(service):
    """The Python client, calling `service` as its operator."""
    with Client(service.url, service.key) as client:
        yield client


@pytest.fixture
def customer(service):
    """A client of `service` with a new key of its own, whose id is `customer.owner`."""
    with service.client(service.create_key()) as http:
        http.owner = http.get("/v1/me").json()["id"]
        yield http


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    """Like `service`, on a small random checkpoint that can write, with two adapters."""
    import torch
    from safetensors.torch import save_file

    from harness.small_checkpoint import make_checkpoint, small_shape

    folder = tmp_path_factory.mktemp("writer")
    (folder / "loras/styles").mkdir(parents=True)
    layer = "transformer.transformer_blocks.0.attn.to_q"
    factors = {f"{layer}.lora_A.weight": torch.eye(2, 64), f"{layer}.lora_B.weight": torch.eye(64, 2)}
    for name in ("ink", "styles/chalk"):
        save_file(factors, folder / f"loras/{name}.safetensors")
    with Cluster(
        folder, model=make_checkpoint(folder / "small", small_shape()), loras=folder / "loras"
    ) as cluster:
        cluster.start_api()
        cluster.start_worker()
        yield cluster


@pytest.fixture(scope="session")
def puppet(tmp_path_factory):
    """A service whose worker is the test itself. Tests share it, so end every job that you submit."""
    with puppet_service(tmp_path_factory.mktemp("puppet")) as cluster:
        yield cluster


@pytest.fixture
def cluster(tmp_path):
    """A Redis and a folder of the test's own, with no process started."""
    with Cluster(tmp_path / "cluster") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _scratch_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis")).start()
    yield server
    server.kill()


@pytest.fixture
def redis_server(_scratch_redis):
    """An empty Redis."""
    _scratch_redis.client.flushall()
    return _scratch_redis


@pytest.fixture
def anyio_backend():
    return "asyncio"
