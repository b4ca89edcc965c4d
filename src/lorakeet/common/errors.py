"""Failures whose message is meant for the user. Each class names the gRPC status that carries it."""


class LorakeetError(Exception):
    status = "INTERNAL"


class StartupError(LorakeetError):
    """A process cannot start. The command line prints it as one line."""


class InvalidArgumentError(LorakeetError, ValueError):
    status = "INVALID_ARGUMENT"


class UnimplementedError(LorakeetError):
    status = "UNIMPLEMENTED"


class NotFoundError(LorakeetError):
    status = "NOT_FOUND"


class ResourceExhaustedError(LorakeetError):
    status = "RESOURCE_EXHAUSTED"


class UnauthenticatedError(LorakeetError):
    status = "UNAUTHENTICATED"


class RefusedExecutorError(LorakeetError):
    status = "FAILED_PRECONDITION"


class PermissionDeniedError(LorakeetError):
    status = "PERMISSION_DENIED"


class UnavailableError(LorakeetError):
    status = "UNAVAILABLE"


class NotANumberError(LorakeetError):
    def __str__(self) -> str:
        return "the model's output for this request is NaN or infinite; its adapter may overflow this --dtype"


class AdapterError(InvalidArgumentError):
    """An adapter is broken, does not fit the model, or has a form that cannot be served."""


class UnsupportedAdapterError(AdapterError):
    status = "UNIMPLEMENTED"


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def quoted(value: object) -> str:
    """A user's value, escaped and bounded: a gRPC status that is too long never arrives."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
