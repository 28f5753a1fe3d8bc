"""Everything that the client raises about the service."""

from inkmill.client.records import Job


class InkmillError(Exception):
    """The base class of every error that the client raises."""


class APIError(InkmillError):
    """The service refused a request. `param` names the field at fault, and `code` is stable."""

    def __init__(self, message: str, status: int, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message, status, code, param)
        self.retry_seconds: float | None = None  # its Retry-After
        self.final = False  # The service says that no retry will help, as at a monthly cap.
        self.message = message
        self.status = status
        self.code = code
        self.param = param

    def __str__(self) -> str:
        return self.message


class Unreachable(InkmillError):
    """No valid answer came from the service, even after retrying."""


class JobFailed(InkmillError):
    """The job failed or was canceled, so it has no result."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        if self.job.status == "canceled":
            return f"Job {self.job.id} was canceled."
        return f"Job {self.job.id} failed: {self.job.error.message if self.job.error else 'no reason given'}"


class WaitTimeout(InkmillError, TimeoutError):
    """The wait ended before the job did. The job goes on."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"Job {self.job.id} is still {self.job.status}."


class InvalidWebhook(InkmillError):
    """A delivery was not signed with this secret, was changed, or is too old."""
