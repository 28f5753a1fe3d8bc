"""Through the HTTP API, against what `harness.hunyuan_makers` recorded from the makers' code."""

import io

import numpy as np
import pytest
from PIL import Image

from harness.cluster import Cluster
from harness.hunyuan_makers import CASES, RECORD, STRIDE, job_input
from inkmill.client import Client


@pytest.fixture(scope="module")
def client(request, folders, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("hunyuan"), model=folders[request.param]) as cluster:
        cluster.start_api()
        cluster.start_worker()
        with Client(cluster.url, cluster.key) as client:
            yield client


@pytest.mark.parametrize(
    ("client", "name"),
    [(name.partition("-")[0], name) for name in CASES],
    indirect=["client"],
    scope="module",
)
def test_a_job_has_the_makers_words_and_picture(client, name):
    record = np.load(RECORD)
    case = CASES[name]
    job = client.generate(job_input(name))
    assert (job.text or "") == record[f"{name}.words"]
    idle = ["input.temperature has no effect, since this job writes nothing."] * ("vanilla" in name)
    assert job.warnings == idle
    if case.get("output") == "text":
        return
    ours = Image.open(io.BytesIO(client.download(job.output[0]))).convert("RGB")
    theirs = record[f"{name}.pixels"].astype(float)
    assert list(ours.size) == list(record[f"{name}.size"])
    assert theirs.std() > 20
    assert np.abs(np.asarray(ours)[::STRIDE, ::STRIDE] - theirs).mean() < 0.02
