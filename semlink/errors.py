"""The exception hierarchy. Each class has an HTTP status and a stable `code`, which programs match on."""

import copy
import logging
from typing import NotRequired, Self, TypedDict


class ErrorPayload(TypedDict):
    """The body of an HTTP error response."""

    detail: str
    code: str
    parameter: NotRequired[str]


class SemlinkError(Exception):
    """The base class of all semlink errors.

    `code` refines the class's default code. `parameter` names the argument that the caller should change.
    """

    status = 500
    code = "internal_error"

    def __init__(self, message: str, *, code: str | None = None, parameter: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.parameter = parameter or None

    def with_message(self, message: str) -> Self:
        """Return a copy that has `message`, and the same class, code and parameter."""
        error = copy.copy(self)
        error.args = (message,)
        return error

    def to_payload(self) -> ErrorPayload:
        payload = ErrorPayload(detail=str(self), code=self.code)
        if self.parameter is not None:
            payload["parameter"] = self.parameter
        return payload


class InputError(SemlinkError, ValueError):
    """The caller's input or settings are invalid."""

    status = 422
    code = "invalid_input"


class UnauthorizedError(SemlinkError):
    """The request lacks a valid token or API key."""

    status = 401
    code = "unauthorized"


class ForbiddenError(SemlinkError):
    """The request is cross-origin."""

    status = 403
    code = "forbidden"


class NotFoundError(InputError):
    """The named task, gallery, receiver, component or push does not exist."""

    status = 404
    code = "not_found"


class ConflictError(SemlinkError):
    """The request is valid, but incompatible with the current model or state."""

    status = 409
    code = "conflict"


class TooLargeError(InputError):
    """The input exceeds a documented limit."""

    status = 413
    code = "too_large"


class BusyError(SemlinkError):
    """The service's queue is full. The request may be retried after `retry_after_s`."""

    status = 429
    code = "busy"

    def __init__(
        self, message: str, retry_after_s: int = 1, *, code: str | None = None, parameter: str | None = None
    ) -> None:
        super().__init__(message, code=code, parameter=parameter)
        self.retry_after_s = retry_after_s


class UnavailableError(SemlinkError):
    """A service or a download is unreachable."""

    status = 503
    code = "unavailable"


class DeadlineError(UnavailableError):
    """A service did not respond before the deadline."""

    status = 504
    code = "deadline_exceeded"


_ERROR_CLASS_BY_STATUS = {
    error_class.status: error_class
    for error_class in (
        InputError,
        UnauthorizedError,
        ForbiddenError,
        NotFoundError,
        ConflictError,
        TooLargeError,
        BusyError,
        UnavailableError,
        DeadlineError,
    )
}


def restore_error(status: int, message: str, code: str | None = None, parameter: str | None = None) -> SemlinkError:
    """Reconstruct the exception that another process reported."""
    return _ERROR_CLASS_BY_STATUS.get(status, SemlinkError)(message, code=code, parameter=parameter)


def sanitize_error(error: Exception, service: str) -> SemlinkError:
    """Return an error that is safe to send to a client. An unexpected exception is logged, and its text withheld."""
    if isinstance(error, SemlinkError):
        return error
    logging.getLogger(__name__).error("an internal error", exc_info=error)
    return SemlinkError(f"an internal error: see the {service}'s log")


def drop_traceback[Error: BaseException](error: Error) -> Error:
    """Return `error` without its traceback and causes.

    Their stack frames reference the request and, through futures and result lists, the error itself. That reference
    cycle would keep a rejected body in memory until the next garbage collection.
    """
    error.__cause__ = None
    error.__context__ = None
    return error.with_traceback(None)


def get_http_status(outcome: object) -> int:
    """Return the HTTP status of a result or an exception."""
    if isinstance(outcome, SemlinkError):
        return outcome.status
    return 500 if isinstance(outcome, Exception) else 200
