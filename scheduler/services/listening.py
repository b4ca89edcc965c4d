"""The scheduler's two gRPC servers: the public one, and the executors'."""

import logging
import os
from pathlib import Path
from typing import Any

import grpc

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.credentials import check_tls_files
from lorakeet.common.errors import StartupError
from lorakeet.link import wire
from lorakeet.scheduler.services.addresses import check_public_address, probe_address, socket_path

log = logging.getLogger(__name__)

SERVICES = ("lorakeet.v1.InferenceService", "lorakeet.v1.AdapterService")
WHOLE_SERVER = ""  # the health service's name for all services together
MAX_OPTION_VALUE = 2**31 - 1
PUBLIC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server would share the port.
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server.max_pending_requests", 100_000),  # Past 1,000 by default, a burst of calls is cancelled.
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # seconds. By default a call is cancelled after 30.
)


def check_addresses(config: SchedulerConfig) -> None:
    """Reports a port in use or an unsafe choice of address. Call it early, before a model is downloaded."""
    check_public_address("--listen", config.listen, config)
    for address in config.executor_listen:
        probe_address("--executor-listen", address)
        if socket_path(address) is None and not config.executor_secret_file:
            raise StartupError(f"--executor-listen {address} is over TCP, which needs --executor-secret-file")


class PublicServer:
    """The server that clients call. Add its services to `server`, and then start it."""

    def __init__(self, config: SchedulerConfig) -> None:
        message_limit = ("grpc.max_receive_message_length", min(config.max_message, MAX_OPTION_VALUE))
        self.server = grpc.aio.server(options=(*PUBLIC_OPTIONS, message_limit))
        credentials = _tls("--tls", cert=config.tls_cert, key=config.tls_key, client_ca=config.tls_client_ca)
        self.address = _bind(self.server, config.listen, credentials)
        self._health: Any = None
        self._idle_channel = grpc.aio.insecure_channel(self.address)  # It never connects, as no call is made on it.

    def listen_privately(self, path: Path) -> None:
        """Also listens on a socket that only this user can open, where there is no TLS."""
        _bind_private_socket(self.server, f"unix:{path}", folder=path.parent)

    async def start(self) -> None:
        self._add_health_and_reflection()
        await self.set_serving(False)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        if self._health is None:
            return
        status = "SERVING" if serving else "NOT_SERVING"
        for service in (WHOLE_SERVER, *SERVICES):
            await self._health.set(service, status)

    async def round_trip(self) -> None:
        """Sends an event through the one queue by which all of gRPC's events reach the event loop, and waits for it."""
        # An open channel is never in this state, so the answer is sent at once.
        await self._idle_channel.wait_for_state_change(grpc.ChannelConnectivity.SHUTDOWN)

    def _add_health_and_reflection(self) -> None:
        try:
            from grpc_health.v1 import health, health_pb2_grpc
            from grpc_reflection.v1alpha import reflection
        except ImportError as error:  # only when run from a source tree, without its dependencies installed
            log.warning("There are no health and reflection services: %s", error)
            return
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = (*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)


def executor_server(config: SchedulerConfig) -> grpc.aio.Server:
    """Returns the server that executors dial, bound to its addresses and not yet started."""
    server = grpc.aio.server(options=wire.LINK_OPTIONS)
    credentials = _tls("--executor-tls", cert=config.executor_tls_cert, key=config.executor_tls_key, client_ca=None)
    for address in config.executor_listen:
        path = socket_path(address)
        if path:
            _bind_private_socket(server, address, folder=path.parent)
        else:
            bound_address = _bind(server, address, credentials)
            log.info("Executors may dial %s.", bound_address)
    return server


def _bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    """Binds a server to an address, and returns the address with the port that 0 stood for."""
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}; is it in use?") from error
    if socket_path(address):
        return address
    host, _, _ = address.rpartition(":")
    return f"{host}:{port}"


def _bind_private_socket(server: grpc.aio.Server, address: str, folder: Path) -> None:
    """Binds a server to a Unix socket that no other user can open or replace."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    if folder.stat().st_uid not in (0, os.getuid()):
        raise StartupError(f"cannot listen on {address}: its folder belongs to another user")
    old_umask = os.umask(0o077)
    try:
        _bind(server, address, credentials=None)
    finally:
        os.umask(old_umask)


def _tls(flag: str, cert: Path | None, key: Path | None, client_ca: Path | None) -> grpc.ServerCredentials | None:
    """Reads the files of the flags that start with `flag`. Returns None if none of them is given."""
    files = check_tls_files(flag, cert=cert, key=key, client_ca=client_ca)
    if files is None:
        return None
    return grpc.ssl_server_credentials(
        [(Path(files.key).read_bytes(), Path(files.cert).read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=client_ca is not None,
    )
