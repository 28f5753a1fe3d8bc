"""Runs many three-stage chains in one group through faults, and checks the results."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from harness.chaos import insist
from harness.waiting import until

GROUP = "catalogue"
STAGES = {"drawn": "a red circle on a white background", "cut-out": "make it blue", "varied": "make it green"}


def run_catalogue(chaos, chains, faults):
    """Returns the ended jobs, and counts that should all be zero."""
    cluster = chaos.cluster
    submissions = []
    with ThreadPoolExecutor(4) as clients:
        for turn, fault in enumerate(faults):
            share = range(chains * turn // len(faults), chains * (turn + 1) // len(faults))
            submissions += [clients.submit(_submit_chain, cluster, number) for number in share]
            getattr(chaos, fault)()
    ids = [job_id for submission in submissions for job_id in submission.result()]
    close = {"webhook": cluster.receiver.url}
    insist(lambda: cluster.http.post(f"/v1/groups/{GROUP}/close", json=close))
    for job_id in ids:
        cluster.get(job_id, wait=600)
    with suppress(TimeoutError):  # It is counted below.
        until(lambda: cluster.http.get(f"/v1/groups/{GROUP}").json()["webhook"]["status"] == "delivered", 60)
    # A worker that lost a job may report its time after another has finished it.
    until(lambda: not any(worker["jobs"] for worker in cluster.fleet()["workers"]))
    jobs = [cluster.get(job_id) for job_id in ids]
    return jobs, _findings(cluster, jobs)


def _submit_chain(cluster, number):
    ids = []
    for stage, prompt in STAGES.items():
        fields = {
            "prompt": prompt,
            "seed": number,
            "images": [f"job:{job_id}" for job_id in ids[-1:]],
            "group": GROUP,
            "destination": f"products/{number}/{stage}.png",
            "headers": {"Idempotency-Key": f"{number}-{stage}"},
        }
        ids.append(insist(lambda fields=fields: cluster.post(**fields)).json()["id"])
    return ids


def _findings(cluster, jobs):
    succeeded = [job for job in jobs if job["status"] == "succeeded"]
    events = [call.json() for call in cluster.receiver.calls]
    usage = cluster.http.get("/v1/usage").json()["data"]
    expected = {f"destinations/operator/{job['destination']}" for job in jobs}

    def excess(measure, of_jobs):
        return round(abs(sum(row[measure] for row in usage) - of_jobs), 3)

    return {
        "jobs that did not succeed": len(jobs) - len(succeeded),
        "destinations missing or unexpected": len(expected ^ set(cluster.stored("destinations/"))),
        "destinations with other bytes than their job's": sum(
            hashlib.sha256(cluster.read(job["output"][0])).hexdigest() != job["output"][0]["sha256"]
            for job in succeeded
        ),
        "group.ended events too many or too few": abs(
            [event["type"] for event in events].count("group.ended") - 1
        ),
        "events with wrong counts": sum(
            event["data"]["counts"]["succeeded"] != len(jobs) for event in events
        ),
        "jobs in usage too many or too few": excess("jobs", len(jobs)),
        "outputs in usage too many or too few": excess("outputs", len(succeeded)),
        "GPU-seconds in usage too many or too few": excess(
            "gpu_seconds", sum(job["gpu_seconds"] for job in jobs)
        ),
    }
