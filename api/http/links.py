"""Expiring links to a job's routes, with which a web page needs no API key."""

from fastapi import Request

from inkmill.api.http.auth import Caller, base_url_of
from inkmill.infra.errors import Forbidden
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.quota import OPERATOR
from inkmill.infra.store.links import LinkSigner

# The link is the permission, so a page of any site may use it.
ANY_SITE = {"Access-Control-Allow-Origin": "*"}


def link_holder(request: Request, signer: LinkSigner, path: str) -> Caller:
    """The caller, if the request is a signed link to `path`. Use it for that path's job and no other."""
    query = request.query_params
    created = query.get("created", "")
    if not signer.honours(f"{path}?created={created}", query.get("expires", ""), query.get("signature", "")):
        message = "This link has expired or was altered. Read the job again for a fresh one."
        refusal = Forbidden(message, code="invalid_link")
        refusal.headers.update(ANY_SITE)
        raise refusal
    return Caller(OPERATOR, base_url_of(request), operator=False, job_created=float(created))


def events_path(job_id: str) -> str:
    return f"/v1/jobs/{job_id}/events"


def job_link(signer: LinkSigner, job: Job, base_url: str, path: str, *, steady: bool = False) -> str:
    """A link to one of this job's routes. It does not open a later job that has the same id."""
    subject = f"{path}?created={job.created}"
    return f"{base_url}{subject}&{signer.query(subject, steady_since=job.created if steady else None)}"
