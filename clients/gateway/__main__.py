"""The gateway that a server with --http starts as its child. Its arguments are its config as JSON and a log level."""

import asyncio
import json
import math
import os
import signal
import socket
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from lorakeet.clients.connection import Connection
from lorakeet.clients.gateway.channels import Channels
from lorakeet.common.config import GatewayConfig, TlsFiles
from lorakeet.common.lifecycle import die_with_parent
from lorakeet.common.logs import set_up_logging

POLL_SECONDS = 0.05


def main() -> None:
    config = _read_config(sys.argv[1])
    die_with_parent()
    if os.getppid() != config.server_pid:  # It ended before the kernel was asked to watch it.
        return
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It asks for the keys to be read again, which is the server's job.
    set_up_logging("gateway", int(sys.argv[2]))

    from lorakeet.clients.gateway.app import serve_http  # It is slow, so it comes after the tie to the server.

    serve_http(
        socket.socket(fileno=config.listener),
        Connection(f"unix:{config.server_socket}", {}),
        allowed_origins=config.allowed_origins,
        grace_seconds=math.ceil(config.grace_period),
        tls=config.tls,
        side_tasks=[partial(_report_ready, config)],
    )


def _read_config(text: str) -> GatewayConfig:
    config = GatewayConfig(**json.loads(text))
    if config.tls is None:
        return config
    return replace(config, tls=TlsFiles(*config.tls))  # JSON has made it a list.


async def _report_ready(config: GatewayConfig, channels: Channels) -> None:
    """Tells the server once it has been reached. Until then, callers may get 503."""
    # After dialling too early, gRPC would pause for a second or two.
    while not Path(config.server_socket).exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(POLL_SECONDS)
    await channels.public.channel_ready()
    Path(config.ready_file).touch()  # noqa: ASYNC240


if __name__ == "__main__":
    main()
