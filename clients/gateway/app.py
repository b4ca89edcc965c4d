"""Runs the routes on Starlette and uvicorn."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakeet.clients.connection import Connection, ConnectionOptions
from lorakeet.clients.gateway.errors import EXPECTED, describe
from lorakeet.clients.gateway.routes import ROUTES
from lorakeet.common.errors import StartupError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub

log = logging.getLogger(__name__)

MAX_BODY = 96 << 20  # the server's default limit on a message, in base64


def run_gateway(server: str, options: ConnectionOptions, listen: str, allow_unauthenticated: bool) -> None:
    host, _, port = listen.rpartition(":")
    try:
        connection = Connection(server, options)
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=2048)
    except (OSError, ValueError, OverflowError) as error:
        raise StartupError(f"the gateway cannot start on {listen}: {error}") from error
    address, bound = listener.getsockname()[:2]
    if not (ipaddress.ip_address(address).is_loopback or allow_unauthenticated or _needs_keys(connection)):
        raise StartupError(
            f"--listen {listen} is beyond loopback, and the server takes calls without an API key; "
            "give it --api-keys, or accept that with --allow-unauthenticated"
        )

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[dict[str, Any]]:
        async with connection.open_async() as channel:
            log.info("The gateway for %s is at http://%s:%d/v1.", server, host, bound)
            yield {"channel": channel}

    app = Starlette(routes=ROUTES, lifespan=lifespan, exception_handlers=dict.fromkeys(EXPECTED, _failure))
    settings = uvicorn.Config(_cancelled_on_disconnect(app), log_level="warning", timeout_graceful_shutdown=30)
    uvicorn.Server(settings).run([listener])


def _needs_keys(connection: Connection) -> bool:
    log.info("Asking the server whether it needs API keys.")
    with connection.open() as channel:
        try:
            InferenceServiceStub(channel).GetServerInfo(pb.GetServerInfoRequest(), wait_for_ready=True)
        except grpc.RpcError as error:
            return bool(error.code() == grpc.StatusCode.UNAUTHENTICATED)
    return False


async def _failure(_: Request, error: Exception) -> Response:
    status, body = describe(error)
    return JSONResponse(body, status)


def _cancelled_on_disconnect(app: ASGIApp) -> ASGIApp:
    """Starlette notices a client's leaving only while it streams, and a reply may wait long before that."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request, unread = Request(scope, receive), asyncio.Queue[Message]()
        try:
            unread.put_nowait({"type": "http.request", "body": await _read_body(request)})
        except HTTPException as error:
            return await (await _failure(request, error))(scope, receive, send)
        except ClientDisconnect:
            return None
        answering, leaving = asyncio.ensure_future(app(scope, unread.get, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if not answering.cancel():
                answering.result()

    return guarded


async def _read_body(request: Request) -> bytes:
    # A web page can post a form to loopback without asking. It cannot post JSON.
    is_json = request.headers.get("content-type", "").startswith("application/json")
    if request.method == "POST" and "origin" in request.headers and not is_json:
        raise HTTPException(415, "the content type must be application/json")
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY:
            raise HTTPException(413, f"the body is past the limit of {MAX_BODY} bytes")
    return bytes(body)
