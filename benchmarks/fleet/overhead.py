"""What the service adds to the engine's own time on an idle worker, from POST to the end of the wait."""

import base64
import json
import statistics
import time

import uvloop

from benchmarks.fleet.rig import Json, installation, run
from benchmarks.fleet.wire import Wire, connect, request
from benchmarks.report import Report
from harness.cluster import Cluster
from inkmill.pipeline import catalog
from inkmill.pipeline.engine import Engine, EngineOptions
from inkmill.pipeline.family import Limits

# Few steps, because the service's share does not grow with them and the noise does.
PLAIN: Json = {"prompt": "a red circle on a white background", "num_inference_steps": 2}


def bare_seconds(engine: Engine, planned: Json, files: list[bytes]) -> float:
    """From a checked request to encoded files, with no service at all."""
    began = time.perf_counter()
    task = engine.prepare(planned, files, owner="", indexes=range(planned["n"]))
    engine.start(task)
    for _ in range(planned["num_inference_steps"]):
        engine.step(task.samples)
    for sample in task.samples:
        engine.finish(sample).encode()
    engine.release(task)
    return time.perf_counter() - began


async def serve(wire: Wire, key: str, fields: Json) -> tuple[float, Json]:
    submit, began = request(key, "/v1/jobs", {"input": fields}), time.perf_counter()
    job = json.loads(await wire.ask(submit))
    job = json.loads(await wire.ask(request(key, f"/v1/jobs/{job['id']}?wait=60")))
    assert job["status"] == "succeeded", job
    return time.perf_counter() - began, job


async def compare(report: Report, cluster: Cluster, key: str, engine: Engine, turns: int, seed: int) -> None:
    picture = cluster.download(cluster.finish(cluster.submit(**PLAIN, width=128, height=128, seed=seed)))
    edit = PLAIN | {"prompt": "make it blue", "images": [base64.b64encode(picture).decode()]}
    kinds = {"one image": (PLAIN, []), "an edit": (edit, [picture]), "n=4": (PLAIN | {"n": 4}, [])}
    async with connect(cluster) as wire:
        for name, (fields, files) in kinds.items():
            added, bare = [], []
            for turn in range(turns):
                seconds, job = await serve(wire, key, fields | {"seed": seed + turn})
                bare.append(1000 * bare_seconds(engine, job["input"], files))
                added.append(1000 * seconds - bare[-1])
            report.add(
                f"{name}, median ms added",
                statistics.median(added),
                at_most=50,
                p90_ms=statistics.quantiles(added, n=10)[-1],
                engine_ms=statistics.median(bare),
            )


def measure(report: Report, turns: int, seed: int) -> None:
    import torch

    torch.set_num_threads(1)  # as the harness's workers have it
    engine = catalog.open_model("sandbox", None, Limits()).load(EngineOptions("sandbox", device="cpu"))
    engine.warm_up()
    with installation() as cluster:
        cluster.start_worker()
        uvloop.run(compare(report, cluster, cluster.create_key(), engine, turns, seed))


if __name__ == "__main__":
    run(measure, __doc__, turns=200, seed=1)
