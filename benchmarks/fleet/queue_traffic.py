"""Submits jobs straight to a Redis and finishes four in five. Prints Redis's own microseconds for each.

`migration.py` runs this file as a script, with either today's code or the last release's on the path.
"""

import asyncio
import json
import sys
from importlib import import_module
from typing import Any

INPUT = dict.fromkeys(["negative_prompt", "mask"]) | {
    **{"prompt": "a red kite", "images": [], "width": 1024, "height": 1024, "n": 1, "seed": 1},
    **{"num_inference_steps": 40, "output_format": "png", "resolution": 1024, "true_cfg_scale": 4},
    **{"step_cache": 0, "background": "auto"},
}
MODULES = {
    "today": ("redis.database", "queue.jobs", "queue.job", "queue.leases", "accounts.api_keys", "settings"),
    "release": ("database", "queue", "job", "leases", "api_keys", "settings"),
}
AT_ONCE = 100


async def main(code: str, url: str, count: int) -> None:
    redis, jobs, job, leases, keys, settings = (import_module(f"inkmill.infra.{n}") for n in MODULES[code])
    database = redis.Database(url)
    await database.open()
    queue = jobs.JobQueue(database, settings.Settings(max_queued=10**9))
    admission = jobs.Admission if code == "today" else jobs.Application
    order = job.Order(input=INPUT, outputs=1, steps=40)
    run = job.Run(revision=None, device="cpu", precision="fp32", gpu_seconds=1, largest_batch=1)

    async def submit(number: int) -> None:
        owner = f"{number % 50:010}"
        await queue.submit(admission(job.new_id(owner, None), owner, "m", "", keys.Quota()), order, cost=1)

    async def finish(number: int) -> None:
        worker = leases.Leases(database, f"worker_{number % AT_ONCE}", "m", 600)
        await worker.succeed(await worker.claim(list(job.Priority), empty=True), run, gpu_seconds=1, cost=1)

    async def microseconds(action: Any, times: int) -> float:
        await database.command("CONFIG RESETSTAT")
        for start in range(0, times, AT_ONCE):
            await asyncio.gather(*map(action, range(start, min(times, start + AT_ONCE))))
        return float((await database.command("INFO", "commandstats"))["cmdstat_evalsha"]["usec"] / times)

    submitting = await microseconds(submit, count)
    print(json.dumps({"submit": submitting, "claim and end": await microseconds(finish, count * 4 // 5)}))
    await database.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
