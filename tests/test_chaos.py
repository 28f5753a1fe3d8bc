from harness.catalogue import run_catalogue
from harness.chaos import Chaos, mixed_inputs, shuffled

FAULTS = ["kill_worker"] * 3 + ["drain_worker", "pause_worker", "kill_redis", "kill_api", "freeze_store"]
FAULTS += ["lose_replies", "start_strays"]


def test_through_kills_pauses_and_outages_every_job_ends_once_with_its_calm_bytes(cluster, service):
    inputs = mixed_inputs(40, seed=1)
    calm = [service.finish(job) for job in [service.submit(**fields) for fields in inputs]]
    cluster.use_s3(service.s3)
    # An unlucky job can be in every one of these crashes, which would rightly fail it at the third.
    cluster.settings |= {"lease_seconds": 2, "webhook_timeout_seconds": 2, "max_attempts": 10}
    cluster.use_proxy()
    cluster.start_api()
    chaos = Chaos(cluster, workers=2, seed=1)

    jobs = chaos.run(inputs, shuffled(FAULTS, seed=1))

    assert max(job["attempts"] for job in jobs) > 1, "no fault met a job"
    findings = chaos.audit.findings(jobs, calm)
    assert findings == dict.fromkeys(findings, 0)


def test_through_kills_a_catalogue_of_chains_ends_whole_with_one_webhook_and_true_usage(cluster):
    cluster.settings |= {"lease_seconds": 2, "max_attempts": 10}
    cluster.start_api()
    jobs, findings = run_catalogue(Chaos(cluster, workers=1, seed=1), 12, ["kill_worker", "kill_redis"])
    assert (len(jobs), findings) == (36, dict.fromkeys(findings, 0))
