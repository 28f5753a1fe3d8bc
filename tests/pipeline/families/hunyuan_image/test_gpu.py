"""Three layers of the published size, where there is a GPU."""

import pytest
import torch

from harness.full_size import Bench, free_memory, picture
from harness.hunyuan_full_size import configuration, random_weights
from inkmill.pipeline.families.hunyuan_image.memory import Budget

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
JOB = {"num_inference_steps": 2, "max_tokens": 6, "size": "1024x1024"}


def test_a_job_has_the_same_bytes_alone_in_a_batch_and_with_experts_on_the_host(monkeypatch):
    def load(**options):
        return Bench(configured=configuration(layers=3), weights=random_weights, precision="int8", **options)

    bench = load()
    alone = bench.draw(**JOB)
    others = [
        bench.start(**JOB, prompt=f"sea {index}", files=[picture(0)] * (index == 0)) for index in range(2)
    ]
    assert bench.finish(*others, bench.start(**JOB))[-1] == alone
    del bench, others
    free_memory()
    monkeypatch.setattr(Budget, "host_share", lambda *_: 0.3)
    offloaded = load(offload=True)
    assert offloaded.engine.denoiser.experts.host_bytes > 0
    assert offloaded.draw(**JOB) == alone
