"""How both clients reach a server: the channel's settings, TLS and the API key."""

import os
from pathlib import Path
from typing import Any, TypedDict

import grpc

DEFAULT_SERVER = "127.0.0.1:50051"

File = str | os.PathLike[str]


class ConnectionOptions(TypedDict, total=False):
    timeout: float | None  # each call's deadline, in seconds
    api_key: str | None
    tls: bool  # Any of the files below implies it.
    ca_cert: File | None
    client_cert: File | None
    client_key: File | None


class Connection:
    def __init__(self, server: str, options: ConnectionOptions) -> None:
        if unknown := options.keys() - ConnectionOptions.__optional_keys__:
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        key = (options.get("api_key") or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("an API key has only printable ASCII characters")
        metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self.call_options: dict[str, Any] = {"timeout": options.get("timeout"), "metadata": metadata}
        self._server = server
        self._channel_options = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
        self._channel_options.append(("grpc.max_reconnect_backoff_ms", 2000))
        if server.startswith(("127.", "localhost:", "[::1]:", "unix:")):
            self._channel_options.append(("grpc.enable_http_proxy", 0))
        files = options.get("ca_cert"), options.get("client_key"), options.get("client_cert")
        if bool(files[1]) != bool(files[2]):
            raise ValueError("mutual TLS needs both a client certificate and its key")
        contents = (Path(file).read_bytes() if file else None for file in files)
        self._credentials = grpc.ssl_channel_credentials(*contents) if options.get("tls") or any(files) else None

    def open(self) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(self._server, self._credentials, self._channel_options)
        return grpc.insecure_channel(self._server, self._channel_options)

    def open_async(self) -> grpc.aio.Channel:
        if self._credentials:
            return grpc.aio.secure_channel(self._server, self._credentials, self._channel_options)
        return grpc.aio.insecure_channel(self._server, self._channel_options)
