"""What a large adapter's upload costs the API in memory, and what signing adds to a picture."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.fleet.rig import run
from benchmarks.report import Report
from harness.cluster import Cluster
from harness.servers import S3Server
from harness.signing import signing_settings
from inkmill.infra.settings import Settings
from inkmill.pipeline.pictures.write import write_picture
from inkmill.worker.signing import Signer

_WIDTH = 256  # of the sandbox's layers
_PIECE_BYTES = 2**20


def measure(report: Report, mebibytes: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _signing(report, Path(folder))
        with Cluster(Path(folder, "folder")) as cluster:
            _upload(report, cluster, mebibytes, "a folder")
        Path(folder, "server").mkdir()
        s3 = S3Server(Path(folder, "server")).start()
        try:
            with Cluster(Path(folder, "s3"), s3) as cluster:
                _upload(report, cluster, mebibytes, "S3")
        finally:
            s3.kill()


def _signing(report: Report, folder: Path) -> None:
    signer = Signer(Settings(**signing_settings(folder)))
    noise = np.random.default_rng(0).integers(0, 256, (1024, 1024, 4), np.uint8)
    noise[..., 3] = 255
    picture = write_picture(noise, "png", model="model", seed=0)
    times, cpu_times = [], []
    for _ in range(30):
        began, cpu_began = time.perf_counter(), time.process_time()
        signer.sign(picture, "model")
        times.append(1000 * (time.perf_counter() - began))
        cpu_times.append(1000 * (time.process_time() - cpu_began))
    name = "ms to sign a 1024x1024 PNG of noise"
    report.add(name, statistics.median(times), at_most=30, cpu_ms=statistics.median(cpu_times))


def _upload(report: Report, cluster: Cluster, mebibytes: int, store: str) -> None:
    api = psutil.Process(cluster.start_api().pid)
    resident = [api.memory_info().rss]

    def body() -> Iterator[bytes]:
        yield _header(mebibytes * _PIECE_BYTES)
        for _ in range(mebibytes):
            yield bytes(_PIECE_BYTES)
            resident.append(api.memory_info().rss)

    cluster.http.put("/v1/loras/large", content=body(), timeout=300).raise_for_status()
    growth = (max(*resident, api.memory_info().rss) - resident[0]) / 1e6
    report.add(f"MB that the API grows by while {mebibytes} MiB go to {store}", growth, at_most=100)


def _header(size: int) -> bytes:
    half = size // 2
    rank = half // (4 * _WIDTH)
    layer = "transformer_blocks.0.attn.to_v"
    tensors = {
        f"{layer}.lora_A.weight": {"dtype": "F32", "shape": [rank, _WIDTH], "data_offsets": [0, half]},
        f"{layer}.lora_B.weight": {"dtype": "F32", "shape": [_WIDTH, rank], "data_offsets": [half, size]},
    }
    text = json.dumps(tensors).encode()
    return len(text).to_bytes(8, "little") + text


if __name__ == "__main__":
    run(measure, __doc__, mebibytes=1024)
