"""Failures whose message is meant for the user. Each class names the gRPC status that carries it."""

LONGEST_COMPLAINT = 300  # characters
LONGEST_QUOTE = 200
REASON_KEY = "lorakeet-reason"  # in a failed call's trailing metadata


class LorakeetError(Exception):
    """A failure that is reported by its message alone, without a traceback."""

    status = "INTERNAL"
    reason = ""  # a word for programs, where they must tell apart two causes of one status


class StartupError(LorakeetError):
    """A process cannot start. The command line prints it as one line."""


class InvalidArgumentError(LorakeetError, ValueError):
    """A request is malformed, so sending it again will not help."""

    status = "INVALID_ARGUMENT"


class ContextOverflowError(InvalidArgumentError):
    """A prompt does not fit the context, so a shorter one would be served."""

    reason = "context_length_exceeded"


class UnimplementedError(LorakeetError):
    """A request is valid, but asks for something that this server cannot do."""

    status = "UNIMPLEMENTED"


class NotFoundError(LorakeetError):
    """A request names an adapter or a folder that does not exist."""

    status = "NOT_FOUND"


class ResourceExhaustedError(LorakeetError):
    """A queue, a memory budget, a size limit or the disk has no room."""

    status = "RESOURCE_EXHAUSTED"


class UnauthenticatedError(LorakeetError):
    """A caller's key or secret is missing or wrong."""

    status = "UNAUTHENTICATED"


class RefusedExecutorError(LorakeetError):
    """An executor does not match the scheduler, as when it has other weights or another protocol."""

    status = "FAILED_PRECONDITION"


class PermissionDeniedError(LorakeetError):
    """A caller may not do what it asked."""

    status = "PERMISSION_DENIED"


class UnavailableError(LorakeetError):
    """The server cannot run requests now. The call may be retried."""

    status = "UNAVAILABLE"


class NotANumberError(LorakeetError):
    """The model's output for one request is not finite."""

    def __str__(self) -> str:
        return "the model's output for this request is NaN or infinite; its adapter may overflow this --dtype"


class AdapterError(InvalidArgumentError):
    """An adapter is broken, does not fit the model, or has a form that cannot be served."""


class UnsupportedAdapterError(AdapterError):
    """An adapter is valid, but has a form that is not served."""

    status = "UNIMPLEMENTED"


def first_line(error: BaseException) -> str:
    """Returns the start of a library's complaint, short enough to quote, or the error's class if it says nothing."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:LONGEST_COMPLAINT]


def one_line(message: str) -> str:
    """Joins a message's lines, with one space for each run of white space."""
    return " ".join(message.split())


def quoted(value: object) -> str:
    """Escapes and shortens a user's value for a message. A gRPC status that is too long never arrives."""
    text = repr(value)
    if len(text) > LONGEST_QUOTE:
        return f"{text[:LONGEST_QUOTE]}..."
    return text
