"""How both clients reach a server: the channel's settings, TLS and the API key."""

import os
from pathlib import Path
from typing import Any, TypedDict

import grpc

DEFAULT_SERVER = "127.0.0.1:50051"
LOCAL_PREFIXES = ("127.", "localhost:", "[::1]:", "unix:")
UNLIMITED = -1

File = str | os.PathLike[str]


class ConnectionOptions(TypedDict, total=False):
    """The keyword arguments of `Client` and `AsyncClient`."""

    timeout: float | None  # each call's deadline, in seconds
    api_key: str | None
    tls: bool  # Any of the files below implies it.
    ca_cert: File | None
    client_cert: File | None
    client_key: File | None


class Connection:
    """Checks the options for reaching one server, and opens channels to it."""

    def __init__(self, server: str, options: ConnectionOptions) -> None:
        unknown = options.keys() - ConnectionOptions.__optional_keys__
        if unknown:
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        self.call_options: dict[str, Any] = {
            "timeout": options.get("timeout"),
            "metadata": _authorization(options.get("api_key")),
        }
        self._server = server
        self._channel_options = _channel_options(server)
        self._credentials = _tls_credentials(options)

    def open(self) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(self._server, self._credentials, self._channel_options)
        return grpc.insecure_channel(self._server, self._channel_options)

    def open_async(self, *, own_connection: bool = False) -> grpc.aio.Channel:
        """Unless `own_connection` is set, gRPC lets a process's channels to one server share a connection."""
        options = list(self._channel_options)
        if own_connection:
            options.append(("grpc.use_local_subchannel_pool", 1))
        if self._credentials:
            return grpc.aio.secure_channel(self._server, self._credentials, options)
        return grpc.aio.insecure_channel(self._server, options)


def _authorization(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the metadata that carries an API key, if there is one."""
    key = (api_key or "").strip()
    if not key:
        return ()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("an API key has only printable ASCII characters")
    return (("authorization", f"Bearer {key}"),)


def _channel_options(server: str) -> list[tuple[str, int]]:
    options = [
        ("grpc.max_receive_message_length", UNLIMITED),
        ("grpc.max_send_message_length", UNLIMITED),
        ("grpc.max_reconnect_backoff_ms", 2000),
    ]
    if server.startswith(LOCAL_PREFIXES):  # A proxy could not reach a server on this machine.
        options.append(("grpc.enable_http_proxy", 0))
    return options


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
