"""Failures that are reported by their message alone, with no traceback."""

from collections.abc import Sized


class DraftwireError(Exception):
    """`status` names the gRPC status that carries the error, and `http_status` is its HTTP counterpart."""

    status = "INTERNAL"
    http_status = 500
    code: str | None = None  # OpenAI's
    param: str | None = None  # the request's field that is at fault
    cause = "internal"  # in the metric of failed requests


class ConfigError(DraftwireError):
    """A model, a flag or a pair of services that cannot work."""

    status = "UNIMPLEMENTED"


class InvalidRequestError(DraftwireError):
    status = "INVALID_ARGUMENT"
    http_status = 400
    cause = "invalid_request"


class TooLargeError(InvalidRequestError):
    http_status = 413
    code = "request_too_large"


class FieldError(InvalidRequestError):
    def __init__(self, message: str, param: str, code: str) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class ContextLengthError(InvalidRequestError):
    """Agent frameworks know it by its code and its first words, and then shorten the conversation."""

    code = "context_length_exceeded"
    cause = "context_length"
    first_words = "This model's maximum context length"

    @classmethod
    def of(cls, context: int, cause: str) -> "ContextLengthError":
        return cls(f"{cls.first_words} is {context} tokens. However, {cause}")


class UnknownModelError(InvalidRequestError):
    status = "NOT_FOUND"
    http_status = 404
    code = "model_not_found"
    param = "model"
    cause = "unknown_model"


class UnauthenticatedError(DraftwireError):
    status = "UNAUTHENTICATED"
    http_status = 401
    code = "invalid_api_key"


class OutOfStepError(DraftwireError):
    """A message that does not fit the state of its sequence, or a sequence opened on the wrong replica."""

    status = "FAILED_PRECONDITION"


class OverloadedError(DraftwireError):
    status = "RESOURCE_EXHAUSTED"
    http_status = 429
    code = "rate_limit_exceeded"
    cause = "overloaded"


class UnavailableError(DraftwireError):
    status = "UNAVAILABLE"
    http_status = 503
    cause = "unavailable"


class DeadlineError(DraftwireError):
    status = "DEADLINE_EXCEEDED"
    http_status = 504
    cause = "stalled_client"


class FatalRequestError(DraftwireError):
    """A request that takes targets down. Clients retry a 5xx by themselves, so this is not one."""

    status = "ABORTED"
    http_status = 422
    cause = "fatal_request"


CAUSES = (
    *("invalid_request", "context_length", "unknown_model", "cancelled", "stalled_client"),  # the client's doing
    *("overloaded", "unavailable", "fatal_request", "internal"),
)


def error_for_status(status: str, message: str) -> DraftwireError:
    """The exception that a gRPC status name stands for."""
    if status == ContextLengthError.status and message.startswith(ContextLengthError.first_words):
        return ContextLengthError(message)
    # A subclass that only inherits its status, which any module may add, does not stand for it.
    known: list[type[DraftwireError]] = [*DraftwireError.__subclasses__(), UnknownModelError]
    kinds = {kind.status: kind for kind in known if "status" in vars(kind)}
    return kinds.get(status, DraftwireError)(message)


def status_details(error: DraftwireError) -> str:
    """A status travels in a header, whose size clients limit."""
    return str(error).encode(errors="replace")[:1000].decode(errors="ignore")


def require(condition: object, message: str) -> None:
    """Refuse a request unless `condition` holds."""
    if not condition:
        raise InvalidRequestError(message)


def require_at_most(limit: int, items: Sized, what: str, unit: str = "entries") -> None:
    """For use before the items are copied or looked at."""
    if len(items) > limit:
        raise InvalidRequestError(f"{what} has {len(items)} {unit}; the limit is {limit}")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough for one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
