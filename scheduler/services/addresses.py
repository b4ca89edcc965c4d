"""Checks that an address is free to listen on, and finds out who could reach it."""

import errno
import ipaddress
import socket
from enum import Enum, auto
from pathlib import Path

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import StartupError

UNIX_PREFIX = "unix:"
MAX_PORT = 65535


class Reach(Enum):
    THIS_HOST = auto()
    NETWORK = auto()


def socket_path(address: str) -> Path | None:
    """Returns the path of a Unix socket's address, or None for a TCP address."""
    if address.startswith(UNIX_PREFIX):
        return Path(address.removeprefix(UNIX_PREFIX))
    return None


def check_public_address(flag: str, address: str, config: SchedulerConfig) -> None:
    """Raises unless the address at which `flag` invites clients is free, and is either local or guarded."""
    reach = probe_address(flag, address)
    may_face_the_network = config.api_keys or config.tls_client_ca or config.allow_unauthenticated
    if reach is Reach.NETWORK and not may_face_the_network:
        raise StartupError(
            f"{flag} {address} is beyond loopback, where anyone could use and change adapters; "
            "add --api-keys or --tls-client-ca, or accept that with --allow-unauthenticated"
        )


def probe_address(flag: str, address: str) -> Reach:
    """Raises unless the address that `flag` gave is well formed and free. Returns from where it can be reached."""
    path = socket_path(address)
    if path:
        _check_socket_is_free(path)
        return Reach.THIS_HOST

    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > MAX_PORT:
        raise StartupError(f"{flag} {address} is not HOST:PORT")
    ips = _probe_port(address, host=host.strip("[]"), port=int(port))
    if all(ipaddress.ip_address(ip).is_loopback for ip in ips):
        return Reach.THIS_HOST
    return Reach.NETWORK


def _probe_port(address: str, host: str, port: int) -> list[str]:
    """Checks that a port is free on each IP address of a host, and returns those addresses.

    gRPC gives no cause for a failure, and is content with binding only one of a name's addresses.
    """
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    ips = []
    for family, kind, _, _, socket_address in candidates:
        ips.append(str(socket_address[0]))
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(socket_address)
        except OSError as error:
            # A name's IPv6 address may be unusable on this machine, which is no fault.
            if error.errno == errno.EADDRINUSE or family == socket.AF_INET:
                raise StartupError(f"cannot listen on {address}: {error.strerror}; choose another") from error
    return ips


def _check_socket_is_free(path: Path) -> None:
    """Raises if a server listens on a Unix socket, which gRPC would replace without a word."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(str(path))
        except OSError:
            return
    raise StartupError(f"cannot listen on unix:{path}: it is already in use")
