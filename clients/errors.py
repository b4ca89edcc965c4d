"""What a failed call raises."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc


class ServerError(Exception):
    """A call failed. `code` is its gRPC status, and the message names the cause."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class BadRequestError(ServerError):
    """The request or the adapter is invalid, or not supported. Sending it again will not help."""


class NotFoundError(ServerError):
    """There is no such adapter or folder."""


class AccessError(ServerError):
    """The API key is missing, wrong, or may not do this."""


class LimitError(ServerError):
    """A queue, a budget or a size limit is in the way."""


class UnavailableError(ServerError):
    """The server cannot be reached, is starting or is stopping. The call may be retried."""


ERROR_CLASSES = {
    grpc.StatusCode.INVALID_ARGUMENT: BadRequestError,
    grpc.StatusCode.UNIMPLEMENTED: BadRequestError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.UNAUTHENTICATED: AccessError,
    grpc.StatusCode.PERMISSION_DENIED: AccessError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: LimitError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
}


@contextmanager
def server_errors() -> Iterator[None]:
    """Turns gRPC's errors inside the block into ServerError and its subclasses."""
    try:
        yield
    except grpc.RpcError as error:
        error_class = ERROR_CLASSES.get(error.code(), ServerError)
        raise error_class(error.code(), error.details() or "") from None
