"""Every way in which the service says no. Each error has a status, a stable code, and says what to change."""

import math


class ServiceError(Exception):
    status = 500
    type = "server_error"
    code = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code or self.code
        self.headers: dict[str, str] = {}
        if retry_seconds is not None:
            self.headers["Retry-After"] = str(max(1, math.ceil(retry_seconds)))

    def body(self) -> dict[str, dict[str, str | None]]:
        return {"error": {"message": str(self), "type": self.type, "param": self.param, "code": self.code}}


class BadRequest(ServiceError):
    status = 400
    type = "invalid_request_error"
    code = "invalid_input"


class Unauthorized(ServiceError):
    status = 401
    type = "authentication_error"
    code = "invalid_api_key"

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.headers["WWW-Authenticate"] = "Bearer"


class KeyRevoked(Unauthorized):
    def __init__(self) -> None:
        super().__init__("This API key has been revoked. Ask the operator for another.")


class Forbidden(ServiceError):
    status = 403
    type = "permission_error"
    code = "forbidden"


class NotFound(BadRequest):
    status = 404
    code = "not_found"


class Stalled(BadRequest):
    status = 408
    code = "body_stalled"


class Conflict(BadRequest):
    status = 409
    code = "idempotency_conflict"


class TooLarge(BadRequest):
    status = 413
    code = "too_large"


class HeadersTooLarge(TooLarge):
    status = 431


class TooMany(ServiceError):
    status = 429
    type = "rate_limit_error"
    code = "rate_limited"


class Unavailable(ServiceError):
    """Redis or the store is away. `cause` is for the operator's log, and never for a reply."""

    status = 503
    type = "service_unavailable"

    def __init__(self, message: str, *, code: str, cause: str) -> None:
        super().__init__(message, code=code, retry_seconds=2)
        self.cause = cause


class Misconfigured(Exception):
    """A process cannot start until the operator changes something."""


class Unreachable(Misconfigured):
    """Either a setting is wrong or its server is down, so a restart may help."""
