"""The scheduler's two gRPC servers: the public one, and a private socket for executors."""

import errno
import logging
import os
import socket
from pathlib import Path
from typing import Any

import grpc

from lorakeet import wire
from lorakeet.errors import StartupError

log = logging.getLogger(__name__)

SERVICES = ("lorakeet.v1.InferenceService", "lorakeet.v1.AdapterService")
MAX_MESSAGE = 64 << 20
PUBLIC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server would share the port.
    ("grpc.max_receive_message_length", MAX_MESSAGE),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server.max_pending_requests", 100_000),  # Past 1,000 by default, a burst of calls is cancelled.
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


def check_address(address: str) -> None:
    """So that a port in use is reported before a model is downloaded."""
    host, _, port = address.rpartition(":")
    if address.startswith("unix:"):
        _check_socket_is_free(Path(address.removeprefix("unix:")))
    elif not host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"--listen {address} is not HOST:PORT")
    else:
        _check_port_is_free(host.strip("[]"), int(port), address)


class PublicServer:
    def __init__(self, address: str) -> None:
        self.server = grpc.aio.server(options=PUBLIC_OPTIONS)
        self._health: Any = None
        bound = _bind(self.server, address)
        self.address = address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{bound}"

    async def start(self) -> None:
        try:
            from grpc_health.v1 import health, health_pb2_grpc
            from grpc_reflection.v1alpha import reflection
        except ImportError as error:  # Only when run from a source tree, without its dependencies installed.
            log.warning("There are no health and reflection services: %s", error)
        else:
            self._health = health.aio.HealthServicer()
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
            names = (*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
            reflection.enable_server_reflection(names, self.server)
        await self.set_serving(False)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        for service in ("", *SERVICES) if self._health else ():
            await self._health.set(service, "SERVING" if serving else "NOT_SERVING")


def private_server(address: str) -> grpc.aio.Server:
    if not address.startswith("unix:"):
        raise StartupError(f"--executor-listen {address}: executors are not authenticated, so it must be unix:PATH")
    path = Path(address.removeprefix("unix:"))
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    if path.parent.stat().st_uid not in (0, os.getuid()):
        raise StartupError(f"cannot listen on {address}: its folder belongs to another user")
    _check_socket_is_free(path)
    server = grpc.aio.server(options=wire.LINK_OPTIONS)
    umask = os.umask(0o077)
    try:
        _bind(server, address)
    finally:
        os.umask(umask)
    return server


def _bind(server: grpc.aio.Server, address: str) -> int:
    try:
        return server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}; is it in use?") from error


def _check_port_is_free(host: str, port: int, address: str) -> None:
    """gRPC gives no cause, and is content with binding only one of a name's addresses."""
    try:
        places = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    for family, kind, _, _, place in places:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(place)
        except OSError as error:
            # A name's IPv6 address may be unusable on this machine, which is no fault.
            if error.errno == errno.EADDRINUSE or family == socket.AF_INET:
                raise StartupError(f"cannot listen on {address}: {error.strerror}; change --listen") from error


def _check_socket_is_free(path: Path) -> None:
    """gRPC would replace a live socket without a word."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(str(path))
        except OSError:
            return
    raise StartupError(f"cannot listen on unix:{path}: it is already in use")
