"""A job as one of Replicate's predictions."""

from pathlib import PurePosixPath

from pydantic import JsonValue

from inkmill.api.http.links import job_link
from inkmill.api.replicate.models import version_id
from inkmill.api.replicate.routing import PREFIX
from inkmill.api.service import Service
from inkmill.api.views import rfc3339
from inkmill.infra.queue.job import Job, Status

# In the metadata of a job that was made as a prediction. It holds the model's name as the caller wrote it.
MARK = "inkmill.replicate"
_STATUSES = {Status.QUEUED: "starting", Status.RUNNING: "processing"}


def is_prediction(job: Job) -> bool:
    return MARK in job.order.metadata


def marked(job: Job, name: str) -> JsonValue:
    mark = job.order.metadata.get(MARK)
    return mark.get(name) if isinstance(mark, dict) else None


def output_path(job_id: str, file_name: str) -> str:
    return f"{PREFIX}/predictions/{job_id}/output/{file_name}"


def view_prediction(service: Service, job: Job, base_url: str) -> dict[str, object]:
    url = f"{base_url}{PREFIX}/predictions/{job.id}"
    moments = {"created_at": job.created, "started_at": job.started, "completed_at": job.finished}
    metrics = {}
    if job.started and job.finished:
        metrics = {"predict_time": job.finished - job.started, "total_time": job.finished - job.created}
    return {
        "id": job.id,
        "model": marked(job, "model") or job.model,
        "version": version_id(job.model),
        "status": _STATUSES.get(job.status, job.status),
        "input": job.order.input,
        "output": as_output(job, _links(service, job, base_url)),
        "logs": _logs(job),
        "error": job.error.message if job.error else None,
        "metrics": metrics,
        "data_removed": job.files_expired,
        "urls": {"get": url, "cancel": f"{url}/cancel"},
        **{name: rfc3339(moment) if moment else None for name, moment in moments.items()},
    }


def as_output(job: Job, urls: list[str]) -> list[str] | str | None:
    """As Replicate's models have it: a list of pictures, a list of pieces of text, or one sound."""
    if job.status is not Status.SUCCEEDED or job.files_expired:
        return None
    kind = job.outputs[0].content_type.partition("/")[0]
    if kind == "text":
        return [job.written]
    return urls[0] if kind == "audio" and len(urls) == 1 else urls


def _links(service: Service, job: Job, base_url: str) -> list[str]:
    """Links to the API, because Replicate's client sends its key with a download, and S3 refuses that."""
    names = (f"{index}{PurePosixPath(output.key).suffix}" for index, output in enumerate(job.outputs))
    paths = (output_path(job.id, name) for name in names)
    return [job_link(service.links, job, base_url, path) for path in paths]


def _logs(job: Job) -> str:
    """The warnings and the seed, then a progress bar in the form from which clients read `progress`."""
    lines = [f"Warning: {warning}" for warning in job.order.warnings]
    if "seed" in job.order.input:
        lines.append(f"Using seed: {job.order.input['seed']}")
    if job.started:
        steps = job.order.steps
        step = steps if job.status is Status.SUCCEEDED else job.step
        lines.append(f"{100 * step // steps}%|{'#' * (10 * step // steps):10}| {step}/{steps}")
    return "".join(f"{line}\n" for line in lines)
