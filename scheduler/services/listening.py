"""The scheduler's two gRPC servers: the public one, and the executors'."""

import errno
import ipaddress
import logging
import os
import socket
import ssl
from pathlib import Path
from typing import Any

import grpc

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.credentials import read_file
from lorakeet.common.errors import StartupError
from lorakeet.link import wire

log = logging.getLogger(__name__)

SERVICES = ("lorakeet.v1.InferenceService", "lorakeet.v1.AdapterService")
PUBLIC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server would share the port.
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server.max_pending_requests", 100_000),  # Past 1,000 by default, a burst of calls is cancelled.
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


def check_addresses(config: SchedulerConfig) -> None:
    """So that a port in use or an unsafe choice is reported before a model is downloaded."""
    guarded = config.api_keys or config.tls_client_ca or config.allow_unauthenticated
    if not _check_address("--listen", config.listen) and not guarded:
        raise StartupError(
            f"--listen {config.listen} is beyond loopback, where anyone could use and change adapters; "
            "add --api-keys or --tls-client-ca, or accept that with --allow-unauthenticated"
        )
    for address in config.executor_listen:
        _check_address("--executor-listen", address)
        if not address.startswith("unix:") and not config.executor_secret_file:
            raise StartupError(f"--executor-listen {address} is over TCP, which needs --executor-secret-file")


class PublicServer:
    def __init__(self, config: SchedulerConfig) -> None:
        largest = ("grpc.max_receive_message_length", min(config.max_message, 2**31 - 1))
        self.server, address = grpc.aio.server(options=(*PUBLIC_OPTIONS, largest)), config.listen
        self._health: Any = None
        self.address = _bind(self.server, address, _tls("--tls", config.tls_cert, config.tls_key, config.tls_client_ca))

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


def executor_server(config: SchedulerConfig) -> grpc.aio.Server:
    server = grpc.aio.server(options=wire.LINK_OPTIONS)
    credentials = _tls("--executor-tls", config.executor_tls_cert, config.executor_tls_key, None)
    for address in config.executor_listen:
        if not address.startswith("unix:"):
            log.info("Executors may dial %s.", _bind(server, address, credentials))
            continue
        folder = Path(address.removeprefix("unix:")).parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
        if folder.stat().st_uid not in (0, os.getuid()):
            raise StartupError(f"cannot listen on {address}: its folder belongs to another user")
        umask = os.umask(0o077)
        try:
            _bind(server, address, None)
        finally:
            os.umask(umask)
    return server


def _tls(flag: str, cert: Path | None, key: Path | None, client_ca: Path | None) -> grpc.ServerCredentials | None:
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise StartupError(f"TLS needs both {flag}-cert and {flag}-key")
    pair = read_file(f"{flag}-key", key), read_file(f"{flag}-cert", cert)
    try:  # gRPC would only say that it cannot listen.
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
    except OSError as error:
        raise StartupError(f"the files of {flag}-* must be PEM, with an unencrypted key that fits: {error}") from error
    return grpc.ssl_server_credentials([pair], client_ca.read_bytes() if client_ca else None, client_ca is not None)


def _bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    """Returns the address, with the port that 0 stood for."""
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}; is it in use?") from error
    return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


def _check_address(flag: str, address: str) -> bool:
    """Returns whether only this host can reach it."""
    host, _, port = address.rpartition(":")
    if address.startswith("unix:"):
        _check_socket_is_free(Path(address.removeprefix("unix:")))
        return True
    if not host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"{flag} {address} is not HOST:PORT")
    return all(
        ipaddress.ip_address(found).is_loopback for found in _check_port_is_free(host.strip("[]"), int(port), address)
    )


def _check_port_is_free(host: str, port: int, address: str) -> list[str]:
    """gRPC gives no cause, and is content with binding only one of a name's addresses, which this returns."""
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
                raise StartupError(f"cannot listen on {address}: {error.strerror}; choose another") from error
    return [str(place[4][0]) for place in places]


def _check_socket_is_free(path: Path) -> None:
    """gRPC would replace a live socket without a word."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(str(path))
        except OSError:
            return
    raise StartupError(f"cannot listen on unix:{path}: it is already in use")
