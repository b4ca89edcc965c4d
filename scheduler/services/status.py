"""Turns our errors into gRPC statuses."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import grpc

from lorakeet.common.errors import REASON_KEY, LorakeetError

Context = grpc.aio.ServicerContext[Any, Any]
Service = TypeVar("Service")
Request = TypeVar("Request")
Response = TypeVar("Response")

# What a read or a write raises once its call is over, as when the peer has gone. That can happen before gRPC gets
# round to cancelling the handler.
DisconnectedError = grpc.aio.BaseError

MAX_DETAILS = 2000  # bytes. Clients drop a status whose escaped text passes 8 KB.


def rpc(
    method: Callable[[Service, Request, Context], Awaitable[Response]],
) -> Callable[[Service, Request, Context], Coroutine[Any, Any, Response]]:
    """Decorates a service's method, so that a `LorakeetError` ends its call with that error's status."""

    @functools.wraps(method)
    async def answer(service: Service, request: Request, context: Context) -> Response:
        try:
            return await method(service, request, context)
        except DisconnectedError:
            raise asyncio.CancelledError from None
        except LorakeetError as error:
            status = grpc.StatusCode[error.status]
            details = _truncate(str(error))
            metadata = ((REASON_KEY, error.reason),) if error.reason else ()
        await context.abort(status, details, metadata)

    return answer


def _truncate(details: str) -> str:
    kept = details.encode(errors="replace")[:MAX_DETAILS]
    return kept.decode(errors="ignore")  # The cut may have split a character.
