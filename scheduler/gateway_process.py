"""The gateway of --http. It is a process of its own, so that HTTP and JSON take no time from the scheduler's loop."""

import asyncio
import logging
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from lorakeet.common.config import GatewayConfig, SchedulerConfig
from lorakeet.common.credentials import check_tls_files
from lorakeet.common.errors import StartupError
from lorakeet.scheduler.services.addresses import check_public_address, socket_path
from lorakeet.scheduler.supervisor import POLL_SECONDS, Child

log = logging.getLogger(__name__)

BACKLOG = 16384  # connections that may wait to be accepted, if the kernel allows as many
LAST_WORDS_SECONDS = 1  # for the gateway to tell its clients that the server has stopped


class GatewayProcess:
    """Listens on --http, and has a child answer there.

    The socket is this process's, so the port stays the same across the child's restarts, and callers wait meanwhile.
    The child checks its clients' certificates itself. It calls the server through a socket in `private_folder`, which
    has no TLS, and where every call still needs its caller's API key.
    """

    def __init__(self, config: SchedulerConfig, address: str, private_folder: Path) -> None:
        check_public_address("--http", address, config)
        tls = check_tls_files("--tls", cert=config.tls_cert, key=config.tls_key, client_ca=config.tls_client_ca)
        self.server_socket = private_folder / "gateway.sock"
        self._ready_file = private_folder / "ready"
        self._socket_file = socket_path(address)
        self._listener = _listen(address)
        self.url = _url_of(self._listener, scheme="https" if tls else "http")
        child_config = GatewayConfig(
            server_socket=str(self.server_socket),
            server_pid=os.getpid(),
            ready_file=str(self._ready_file),
            listener=self._listener.fileno(),
            tls=tls,
            allowed_origins=config.allowed_origins,
            grace_period=config.grace_period,
        )
        self._child = Child("Gateway", "lorakeet.clients.gateway", child_config, descriptors=[child_config.listener])
        log.info("The gateway is starting at %s.", self.url)

    async def wait_until_ready(self) -> None:
        """Waits until the child answers and has reached `server_socket`. Raises if it exits first."""
        while True:
            status = self._child.process.poll()
            if status is not None:
                raise StartupError(f"the gateway of --http exited with status {status}")
            if self._ready_file.exists():
                return
            await asyncio.sleep(POLL_SECONDS)

    async def keep_running(self) -> None:
        await self._child.keep_running()

    async def finish(self) -> None:
        """Refuses new connections, and waits until the clients have been sent the rest of their replies."""
        self._stop_listening()
        await self._child.wait_for_exit()

    def close(self) -> None:
        self._stop_listening()
        process = self._child.process
        with suppress(subprocess.TimeoutExpired):
            process.wait(LAST_WORDS_SECONDS)
        process.kill()
        process.communicate()

    def _stop_listening(self) -> None:
        self._child.ask_to_stop()
        self._listener.close()
        if self._socket_file is not None:
            self._socket_file.unlink(missing_ok=True)
            self._socket_file = None  # The path may be the next server's by the time that this one has ended.


def _listen(address: str) -> socket.socket:
    path = socket_path(address)
    try:
        if path is not None:
            if path.is_socket():  # A killed server left it: the probe found nobody there.
                path.unlink()
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(path))
            listener.listen(BACKLOG)
            return listener
        host, _, port = address.rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), int(port)), family=family, backlog=BACKLOG)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror or error}") from error


def _url_of(listener: socket.socket, scheme: str) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}/v1"
