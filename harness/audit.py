"""Checks what became of jobs that were run through faults."""

import hashlib
import re
from collections import Counter, defaultdict

from standardwebhooks import Webhook, WebhookVerificationError


class Audit:
    """Compares a cluster's jobs, webhooks, logs and files with one another."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._verifier = Webhook(cluster.http.get("/v1/webhooks/secret").json()["secret"])
        self._heard = defaultdict(set)  # by job: each different thing that its webhooks said
        self._unverified = 0
        self.deliveries = 0

    def read_webhooks(self):
        """Verify the new webhooks. Call it during the run, because a signature lasts five minutes."""
        for call in self._cluster.receiver.calls[self.deliveries :]:
            self.deliveries += 1
            try:
                job = self._verifier.verify(call.body, call.headers)["data"]
                self._heard[job["id"]].add((call.headers["webhook-id"], *_ending(job)))
            except WebhookVerificationError:
                self._unverified += 1

    def unheard(self, jobs):
        self.read_webhooks()
        return [job for job in jobs if job["id"] not in self._heard]

    def findings(self, jobs, calm):
        """Count each kind of fault. Every count should be zero.

        `calm` holds the same jobs from a run with no faults.
        """
        stored_inputs = {key.split("/")[1] for key in self._cluster.stored("inputs/")}
        successes = Counter(
            event["job"] for process in self._cluster.processes for event in process.events("Job succeeded")
        )
        # Redis counts in the same atomic step that settles, so this sees what a killed worker never logged.
        settled = re.findall(
            r"^inkmill_jobs_ended_total\S* (\S+)", self._cluster.http.get("/metrics").text, re.M
        )
        ended = sum(job["finished_at"] is not None for job in jobs)
        return {
            "jobs without a webhook": len(self.unheard(jobs)),
            "webhooks that failed verification": self._unverified,
            "jobs whose webhooks disagree": sum(
                [said[1:] for said in self._heard[job["id"]]] != [_ending(job)]
                for job in jobs
                if job["id"] in self._heard
            ),
            "jobs that did not succeed": sum(job["status"] != "succeeded" for job in jobs),
            "jobs that workers settled twice": sum(count > 1 for count in successes.values()),
            "settlements too many or too few": abs(sum(map(float, settled)) - ended),
            "jobs whose bytes differ from the calm run's": sum(
                self._digests(job) != [output["sha256"] for output in twin["output"]]
                for job, twin in zip(jobs, calm, strict=True)
            ),
            "jobs whose input files were deleted": sum(
                bool(job["input"]["images"]) and job["id"] not in stored_inputs for job in jobs
            ),
        }

    def _digests(self, job):
        """Hash the job's outputs as the store serves them now."""
        with self._cluster.client(None) as stranger:
            files = [stranger.get(output["url"]).content for output in job["output"]]
        return [hashlib.sha256(file).hexdigest() for file in files]


def _ending(job):
    return job["status"], job["finished_at"], tuple(output["key"] for output in job["output"])
