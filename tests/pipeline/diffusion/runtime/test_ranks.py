"""Several ranks over gloo, as real processes, through the API."""

import base64
import os
import signal

import psutil
import pytest

from harness.full_size import Bench, picture
from harness.small_checkpoint import difference
from harness.waiting import until
from inkmill.pipeline.errors import SetupError

REFERENCE = picture(0, 80, 60)
JOBS = [
    {"prompt": "[slow] kite", "width": 96, "height": 160, "num_inference_steps": 8},
    {
        "prompt": "a",
        "width": 32,
        "height": 32,
        "negative_prompt": "the blue sea",
        "true_cfg_scale": 4,
        "n": 2,
    },
    {"prompt": "kites", "width": 64, "height": 96, "images": [REFERENCE, REFERENCE]},
    {"prompt": "", "width": 64, "height": 64, "rewrite": "recaption", "max_tokens": 5, "step_cache": 0.5},
]
JOBS = [{"seed": 1, "num_inference_steps": 3} | job for job in JOBS]


def submit(cluster, job):
    images = [base64.b64encode(data).decode() for data in job.get("images", [])]
    return cluster.submit(**job | {"images": images})


def followers(worker):
    return [
        child for child in psutil.Process(worker.pid).children() if child.cmdline()[-1].endswith(".ranks")
    ]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_draw_what_one_does_and_end_together(cluster, checkpoint, bench, ranks):
    cluster.settings |= {"model": checkpoint, "lease_seconds": 2}
    cluster.start_api()
    worker = cluster.start_worker(gpus=ranks)
    others = followers(worker)
    assert len(others) == ranks - 1

    jobs = [cluster.finish(job) for job in [submit(cluster, job) for job in JOBS]]
    assert jobs[0]["run"]["largest_batch"] > 1
    assert jobs[0]["run"]["gpus"] == ranks
    for job, request in zip(jobs, JOBS, strict=True):
        fields = {name: value for name, value in request.items() if name != "images"}
        assert difference(cluster.download(job), bench.draw(request.get("images", []), **fields)) < 0.05
    assert cluster.download(cluster.finish(submit(cluster, JOBS[2]))) == cluster.download(jobs[2])

    job = cluster.until_step(submit(cluster, JOBS[0] | {"num_inference_steps": 20}))
    os.kill(others[-1].pid, signal.SIGKILL)
    assert worker.wait() == 1
    until(lambda: all(map(gone, others)))
    cluster.start_worker()
    assert cluster.finish(job)["attempts"] == 2


def test_a_degree_that_does_not_divide_the_heads_is_refused(checkpoint):
    with pytest.raises(SetupError, match="--gpus is 3, but must divide the model's 4 heads: 1, 2, 4"):
        Bench(checkpoint, device="cpu", gpus=3)
