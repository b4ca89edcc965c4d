"""Runs the routes on Starlette and uvicorn."""

import asyncio
import ipaddress
import logging
import resource
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import grpc
import uvicorn
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from lorakeet.clients.connection import Connection, ConnectionOptions
from lorakeet.clients.fleet.addresses import Server
from lorakeet.clients.gateway.callers import Callers
from lorakeet.clients.gateway.channels import Channels
from lorakeet.clients.gateway.errors import EXPECTED_ERRORS, error_response
from lorakeet.clients.gateway.garbage import collect_less_often
from lorakeet.clients.gateway.https import https_settings
from lorakeet.clients.gateway.middleware import Door
from lorakeet.clients.gateway.receipts import DIGEST_HEADER, REQUEST_ID_HEADER, VERSION_HEADER
from lorakeet.clients.gateway.routes import ROUTES
from lorakeet.common.config import TlsFiles
from lorakeet.common.errors import StartupError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub

log = logging.getLogger(__name__)

BACKLOG = 16384  # connections that may wait to be accepted, if the kernel allows as many
ASKING_SECONDS = 5  # for a server to say whether it needs keys
GRACE_SECONDS = 30  # for open requests to finish after SIGTERM

SideTask = Callable[[Channels], Coroutine[None, None, None]]
"""Work that starts as the gateway begins to answer, and is cancelled when it stops."""


def run_gateway(
    servers: Sequence[str],
    options: ConnectionOptions,
    listen: str,
    allow_unauthenticated: bool,
    allowed_origins: Sequence[str] = (),
) -> None:
    """Serves HTTP on `listen`, as a client of the servers, until a signal stops it."""
    host, _, port = listen.rpartition(":")
    try:
        connection = Connection(servers, options)
        listener = _open_listener(host, int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise StartupError(f"the gateway cannot start on {listen}: {error}") from error

    bound_address, bound_port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(bound_address).is_loopback
    if not is_loopback and not allow_unauthenticated and not _needs_keys(connection):
        raise StartupError(
            f"--listen {listen} is beyond loopback, and a server takes calls without an API key; "
            "give it --api-keys, or accept that with --allow-unauthenticated"
        )

    log.info("The gateway for %s is at http://%s:%d/v1.", ", ".join(servers), host, bound_port)
    serve_http(listener, connection, allowed_origins, GRACE_SECONDS)


def serve_http(
    listener: socket.socket,
    connection: Connection,
    allowed_origins: Sequence[str],
    grace_seconds: int,
    tls: TlsFiles | None = None,
    side_tasks: Sequence[SideTask] = (),
) -> None:
    """Answers on a socket that already listens, until a signal comes and the open requests have finished."""
    _allow_many_connections()
    collect_less_often()
    app = build_app(connection, allowed_origins, side_tasks)
    config = uvicorn.Config(
        app,
        loop="asyncio",  # uvloop accepts one connection in each pass, so a burst of them would hold up the next.
        backlog=BACKLOG,
        log_config=None,  # Its lines then take our format.
        log_level="warning",
        timeout_graceful_shutdown=grace_seconds,
        **https_settings(tls),
    )
    uvicorn.Server(config).run(sockets=[listener])


def build_app(connection: Connection, allowed_origins: Sequence[str], side_tasks: Sequence[SideTask] = ()) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[dict[str, Any]]:
        async with aclosing(Channels(connection)) as channels:
            tasks = [asyncio.create_task(side_task(channels)) for side_task in side_tasks]
            yield {"channels": channels, "callers": Callers(channels)}  # Each request finds these in request.state.
            for task in tasks:
                task.cancel()

    app = Starlette(routes=ROUTES, lifespan=lifespan)
    for error_class in EXPECTED_ERRORS:
        app.add_exception_handler(error_class, error_response)
    # This is outermost, so that a preflight needs no key, and a web page can read every refusal.
    return CORSMiddleware(
        Door(app),
        allow_origins=allowed_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=(REQUEST_ID_HEADER, DIGEST_HEADER, VERSION_HEADER),
    )


def _allow_many_connections() -> None:
    """Raises the limit on open files as far as it goes. One key's burst would use up the usual 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Some systems refuse an unlimited number.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    listener = socket.create_server((host.strip("[]"), port), family=family, backlog=BACKLOG)
    # Without this, a body waits 40 ms behind its headers. asyncio sets it only on a socket that names TCP as protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _needs_keys(connection: Connection) -> bool:
    """Waits for a server, and says whether each that answers refuses a call that has no API key."""
    log.info("Asking the server whether it needs API keys.")
    while True:
        statuses = {_status_without_key(connection, server) for server in connection.servers}
        statuses.discard(grpc.StatusCode.DEADLINE_EXCEEDED)
        if statuses:
            return statuses == {grpc.StatusCode.UNAUTHENTICATED}


def _status_without_key(connection: Connection, server: Server) -> grpc.StatusCode:
    with connection.open_one(server) as channel:
        inference = InferenceServiceStub(channel)
        try:
            inference.GetServerInfo(pb.GetServerInfoRequest(), wait_for_ready=True, timeout=ASKING_SECONDS)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK
