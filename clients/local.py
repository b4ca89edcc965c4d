"""Runs a server on this machine for the length of a `with` block."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from lorakeet.clients.errors import ServerError, UnavailableError
from lorakeet.clients.sync import Client
from lorakeet.common.scratch import scratch_folder

POLL_SECONDS = 0.05
STOP_SECONDS = 10
LONGEST_NOTICE = 4096  # bytes


@contextmanager
def serve(model: str | os.PathLike[str], *, api_key: str | None = None, **settings: Any) -> Iterator[Client]:
    """Starts `lorakeet serve` on a private socket, and gives a client of it once it is ready.

    Each setting is a flag's name with underscores, as in `adapter_dir="adapters"`. A list repeats its flag, and a dict
    gives NAME=VALUE pairs. If the server cannot start, this raises ServerError with the cause.
    """
    with local_server(model, settings) as address, Client(address, api_key=api_key) as client:
        yield client


@contextmanager
def local_server(model: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[str]:
    """Gives the server's address. The server also ends if this process is killed."""
    with scratch_folder() as scratch, (scratch / "log").open("wb") as log:
        address = f"unix:{scratch}/server.sock"
        flags = _as_flags({"grace_period": 1, **settings, "model": model, "listen": address})
        command = [sys.executable, "-P", "-m", "lorakeet.cli.tethered", str(os.getpid()), *flags]
        notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)  # The server reports there as it does to systemd.
        notices.bind(str(scratch / "notices"))
        process = subprocess.Popen(
            command,
            env=os.environ | {"NOTIFY_SOCKET": notices.getsockname()},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # So it outlives the interrupt of a notebook's cell.
        )
        try:
            with notices:
                _wait_until_ready(process, notices, scratch / "log")
            yield address
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()
            process.wait()


def _as_flags(settings: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif isinstance(value, Mapping):
            flags += [f"{flag}={key}={item}" for key, item in value.items()]
        elif isinstance(value, list | tuple):
            flags += [f"{flag}={item}" for item in value]
        elif value is not None and value is not False:
            flags.append(f"{flag}={value}")
    return flags


def _wait_until_ready(process: subprocess.Popen[bytes], notices: socket.socket, log: Path) -> None:
    notices.settimeout(POLL_SECONDS)
    while process.poll() is None:
        with suppress(TimeoutError):
            if b"READY=1" in notices.recv(LONGEST_NOTICE):
                return
    raise _start_failure(log)


def _start_failure(log: Path) -> ServerError:
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
    return UnavailableError(grpc.StatusCode.UNAVAILABLE, f"the server could not start: {last_line}")
