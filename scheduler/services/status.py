"""Turns our errors into gRPC statuses."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import grpc

from lorakeet.common.errors import LorakeetError

Context = grpc.aio.ServicerContext[Any, Any]
Service = TypeVar("Service")
Request = TypeVar("Request")
Response = TypeVar("Response")
MAX_DETAILS = 2000  # bytes. Clients drop a status whose escaped text passes 8 KB.


def rpc(
    method: Callable[[Service, Request, Context], Awaitable[Response]],
) -> Callable[[Service, Request, Context], Coroutine[Any, Any, Response]]:
    @functools.wraps(method)
    async def answer(service: Service, request: Request, context: Context) -> Response:
        try:
            return await method(service, request, context)
        except grpc.aio.InternalError:
            # A write fails when the client has gone, sometimes before gRPC gets round to cancelling the handler.
            raise asyncio.CancelledError from None
        except LorakeetError as error:
            status, details = grpc.StatusCode[error.status], str(error).encode(errors="replace")[:MAX_DETAILS]
        await context.abort(status, details.decode(errors="ignore"))

    return answer
