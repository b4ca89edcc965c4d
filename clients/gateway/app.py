"""Runs the routes on Starlette and uvicorn."""

import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import uvicorn
from starlette.applications import Starlette

from lorakeet.clients.connection import Connection, ConnectionOptions
from lorakeet.clients.gateway.errors import EXPECTED_ERRORS, error_response
from lorakeet.clients.gateway.middleware import CancelOnDisconnect
from lorakeet.clients.gateway.routes import ROUTES
from lorakeet.common.errors import StartupError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub

log = logging.getLogger(__name__)

BACKLOG = 2048  # connections that may wait to be accepted
GRACE_SECONDS = 30  # for open requests to finish after SIGTERM


def run_gateway(server: str, options: ConnectionOptions, listen: str, allow_unauthenticated: bool) -> None:
    """Serves HTTP on `listen`, as a client of `server`, until a signal stops it."""
    host, _, port = listen.rpartition(":")
    try:
        connection = Connection(server, options)
        listener = _open_listener(host, int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise StartupError(f"the gateway cannot start on {listen}: {error}") from error

    bound_address, bound_port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(bound_address).is_loopback
    if not is_loopback and not allow_unauthenticated and not _needs_keys(connection):
        raise StartupError(
            f"--listen {listen} is beyond loopback, and the server takes calls without an API key; "
            "give it --api-keys, or accept that with --allow-unauthenticated"
        )

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[dict[str, Any]]:
        async with connection.open_async() as channel:
            log.info("The gateway for %s is at http://%s:%d/v1.", server, host, bound_port)
            yield {"channel": channel}  # Each request finds this as request.state.channel.

    app = Starlette(routes=ROUTES, lifespan=lifespan)
    for error_class in EXPECTED_ERRORS:
        app.add_exception_handler(error_class, error_response)
    config = uvicorn.Config(CancelOnDisconnect(app), log_level="warning", timeout_graceful_shutdown=GRACE_SECONDS)
    uvicorn.Server(config).run(sockets=[listener])


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    return socket.create_server((host.strip("[]"), port), family=family, backlog=BACKLOG)


def _needs_keys(connection: Connection) -> bool:
    """Waits for the server, and says whether it refuses a call that has no API key."""
    log.info("Asking the server whether it needs API keys.")
    with connection.open() as channel:
        try:
            InferenceServiceStub(channel).GetServerInfo(pb.GetServerInfoRequest(), wait_for_ready=True)
        except grpc.RpcError as error:
            return bool(error.code() == grpc.StatusCode.UNAUTHENTICATED)
    return False
