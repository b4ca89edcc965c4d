"""Ends every call with a gRPC status that says why."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, Self, TypeVar

import grpc

from lorakeet.common.errors import REASON_KEY, LorakeetError, first_line

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Service = TypeVar("Service")
Request = TypeVar("Request")
Response = TypeVar("Response")

# What a read or a write raises once its call is over, as when the peer has gone. That can happen before gRPC gets
# round to cancelling the handler.
DisconnectedError = grpc.aio.BaseError

MAX_DETAILS = 2000  # bytes. Clients drop a status whose escaped text passes 8 KB.


class _PeerGone(asyncio.CancelledError):
    """Ends a call quietly, as gRPC's own cancelling of it would."""


class _Status(NamedTuple):
    code: grpc.StatusCode
    details: str
    metadata: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, error: LorakeetError) -> Self:
        metadata = ((REASON_KEY, error.reason),) if error.reason else ()
        return cls(grpc.StatusCode[error.status], _truncate(str(error)), metadata)


def rpc(
    method: Callable[[Service, Request, Context], Awaitable[Response]],
) -> Callable[[Service, Request, Context], Coroutine[Any, Any, Response]]:
    """Decorates a service's method, so that whatever it raises ends its call with a status."""

    @functools.wraps(method)
    async def answer(service: Service, request: Request, context: Context) -> Response:
        try:
            return await method(service, request, context)
        except grpc.aio.AbortError:  # A method that this one called has sent the status.
            raise
        except DisconnectedError:
            raise _PeerGone from None
        except LorakeetError as error:
            status = _Status.of(error)
        except BaseException as error:  # gRPC never answers after one that is no Exception, such as a panic in Rust.
            if _is_cancellation(error):
                raise
            log.exception("A call failed unexpectedly.")
            status = _Status.of(LorakeetError(f"the server failed with {type(error).__name__}: {first_line(error)}"))
        try:
            await context.abort(status.code, status.details, status.metadata)
        except grpc.aio.InternalError:
            raise _PeerGone from None

    return answer


def status_name(error: BaseException | None) -> str:
    """Names the gRPC status of the current call, if it ends with `error`."""
    if error is None:
        return "OK"
    if isinstance(error, LorakeetError):
        return error.status
    if isinstance(error, DisconnectedError) or _is_cancellation(error):
        return "CANCELLED"
    return "INTERNAL"


def _is_cancellation(error: BaseException) -> bool:
    """Tells the end of the call itself from the cancelling of something that it waited for, which is a failure."""
    if isinstance(error, _PeerGone | GeneratorExit):
        return True
    if not isinstance(error, asyncio.CancelledError):
        return False
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


def _truncate(details: str) -> str:
    kept = details.encode(errors="replace")[:MAX_DETAILS]
    return kept.decode(errors="ignore")  # The cut may have split a character.
