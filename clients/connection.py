"""How both clients reach a server or a fleet: the channel's settings, TLS and the API key."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, cast

import grpc

from lorakeet.clients.fleet.addresses import Addresses, Server, is_dns_name
from lorakeet.clients.fleet.aio import AsyncFleetChannel
from lorakeet.clients.fleet.router import Router
from lorakeet.clients.fleet.sync import FleetChannel

DEFAULT_SERVER = "127.0.0.1:50051"
LOCAL_PREFIXES = ("127.", "localhost:", "[::1]:", "unix:")
UNLIMITED = -1
# A host that loses its power or its network closes no connection, so only these timeouts find that it has gone.
FAILOVER_OPTIONS = (
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 5000),  # This is gRPC's timeout for connecting.
)

File = str | os.PathLike[str]
Servers = str | Sequence[str]


class ConnectionOptions(TypedDict, total=False):
    """The keyword arguments of `Client` and `AsyncClient`."""

    timeout: float | None  # each call's deadline, in seconds
    api_key: str | None
    tls: bool  # Any of the files below implies it.
    ca_cert: File | None
    client_cert: File | None
    client_key: File | None


class Connection:
    """Checks the options for reaching servers, and opens channels to them."""

    def __init__(self, server: Servers, options: ConnectionOptions) -> None:
        unknown = options.keys() - ConnectionOptions.__optional_keys__
        if unknown:
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        self.call_options: dict[str, Any] = {
            "timeout": options.get("timeout"),
            "metadata": _authorization(options.get("api_key")),
        }
        self._credentials = _tls_credentials(options)
        self._addresses = [server] if isinstance(server, str) else list(dict.fromkeys(server))
        if not self._addresses:
            raise ValueError("the list of servers is empty")
        self._router: Router | None = None  # One server at a fixed address needs none.
        if len(self._addresses) > 1 or is_dns_name(self._addresses[0]):
            self._router = Router(Addresses(self._addresses))

    @property
    def servers(self) -> list[Server]:
        return self._router.servers if self._router else [Server(self._addresses[0])]

    def open(self) -> grpc.Channel:
        if self._router:
            return cast("grpc.Channel", FleetChannel(self._router, self.open_one))
        return self.open_one(self.servers[0])

    def open_async(self, *, own_connection: bool = False) -> grpc.aio.Channel:
        """Unless `own_connection` is set, gRPC lets a process's channels to one server share a connection."""
        open_one = partial(self._open_one_async, own_connection=own_connection)
        if self._router:
            return cast("grpc.aio.Channel", AsyncFleetChannel(self._router, open_one))
        return open_one(self.servers[0])

    def open_one(self, server: Server) -> grpc.Channel:
        options = self._channel_options(server)
        if self._credentials:
            return grpc.secure_channel(server.target, self._credentials, options)
        return grpc.insecure_channel(server.target, options)

    def _open_one_async(self, server: Server, own_connection: bool) -> grpc.aio.Channel:
        options = self._channel_options(server)
        if own_connection:
            options.append(("grpc.use_local_subchannel_pool", 1))
        if self._credentials:
            return grpc.aio.secure_channel(server.target, self._credentials, options)
        return grpc.aio.insecure_channel(server.target, options)

    def _channel_options(self, server: Server) -> list[tuple[str, int | str]]:
        options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", UNLIMITED),
            ("grpc.max_send_message_length", UNLIMITED),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.dns_min_time_between_resolutions_ms", 5000),  # A lone server may come back at another address.
        ]
        if server.target.startswith(LOCAL_PREFIXES):  # A proxy could not reach a server on this machine.
            options.append(("grpc.enable_http_proxy", 0))
        if server.authority:
            options.append(("grpc.default_authority", server.authority))
        if len(self.servers) > 1:
            options += FAILOVER_OPTIONS
        return options


def _authorization(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the metadata that carries an API key, if there is one."""
    key = (api_key or "").strip()
    if not key:
        return ()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("an API key has only printable ASCII characters")
    return (("authorization", f"Bearer {key}"),)


def _tls_credentials(options: ConnectionOptions) -> grpc.ChannelCredentials | None:
    """Returns None if the options do not ask for TLS."""
    ca_cert = options.get("ca_cert")
    client_cert = options.get("client_cert")
    client_key = options.get("client_key")
    if bool(client_cert) != bool(client_key):
        raise ValueError("mutual TLS needs both a client certificate and its key")
    if not (options.get("tls") or ca_cert or client_cert):
        return None
    return grpc.ssl_channel_credentials(
        root_certificates=_read_if_given(ca_cert),
        private_key=_read_if_given(client_key),
        certificate_chain=_read_if_given(client_cert),
    )


def _read_if_given(file: File | None) -> bytes | None:
    if not file:
        return None
    return Path(file).read_bytes()
