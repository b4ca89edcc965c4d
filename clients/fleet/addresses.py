"""The servers that a list of addresses stands for. A DNS name stands for each of its addresses."""

import ipaddress
import re
import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

REFRESH_SECONDS = 5
HOST_AND_PORT = re.compile(r"(?:dns:///)?(?P<host>[\w.-]+):(?P<port>[0-9]+)")


class Server(NamedTuple):
    target: str  # to dial
    authority: str = ""  # the DNS name and port that it was found by, which its certificate must show


def is_dns_name(address: str) -> bool:
    match = HOST_AND_PORT.fullmatch(address)
    if match is None or match["host"] in ("localhost", "unix"):
        return False
    try:
        ipaddress.ip_address(match["host"])
    except ValueError:
        return True
    return False


class Addresses:
    """Resolves the names at once, and again in the background when `servers` finds the answers old."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._by_address = {address: [Server(address)] for address in addresses}
        self._names = list(filter(is_dns_name, self._by_address))
        self._refreshing = threading.Lock()
        self._resolved_at = 0.0
        self._servers: list[Server] = []
        self._resolve()

    def servers(self) -> list[Server]:
        is_old = self._names and time.monotonic() > self._resolved_at + REFRESH_SECONDS
        if is_old and self._refreshing.acquire(blocking=False):
            threading.Thread(target=self._refresh, daemon=True).start()
        return self._servers

    def _refresh(self) -> None:
        try:
            self._resolve()
        finally:
            self._refreshing.release()

    def _resolve(self) -> None:
        for name in self._names:
            self._by_address[name] = _servers_named(name) or self._by_address[name]
        self._servers = list(dict.fromkeys(server for servers in self._by_address.values() for server in servers))
        self._resolved_at = time.monotonic()


def _servers_named(address: str) -> list[Server]:
    """Returns none if the name cannot be resolved now. One with a single address is left to gRPC, and to its proxy."""
    authority = address.removeprefix("dns:///")
    host, _, port = authority.partition(":")
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    preferred_family = answers[0][0]  # A server with addresses of both families counts once.
    ips = sorted({str(ip) for family, _, _, _, (ip, *_) in answers if family == preferred_family})
    if len(ips) == 1:
        return [Server(address)]
    return [Server(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", authority) for ip in ips]
