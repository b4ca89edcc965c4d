"""Chooses a server for each call, so that an adapter stays on few of them while their load allows."""

import hashlib
import random
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from lorakeet.clients.fleet.addresses import Addresses, Server

# A server takes its adapters' calls until it has this much more than the mean, and then they spill to their next.
OVERLOAD_FACTOR = 1.25
OVERLOAD_CALLS = 8
SHUN_SECONDS = 2  # after a failure, during which a server is the last choice


class Router:
    """Threads may share it. Load is the open calls of this client alone."""

    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses
        self._lock = threading.Lock()
        self._open_calls: Counter[Server] = Counter()
        self._shunned_until: dict[Server, float] = {}

    @property
    def servers(self) -> list[Server]:
        return self._addresses.servers()

    def is_busy(self, server: Server) -> bool:
        return server in self._open_calls

    @contextmanager
    def choose(self, adapter: str, tried: Collection[Server] = ()) -> Iterator[Server]:
        """Counts a call as open on a server for the block. A server is tried again only when all have been."""
        with self._lock:
            server = self._best(adapter, self._candidates(tried))
            self._open_calls[server] += 1
        try:
            yield server
        finally:
            with self._lock:
                self._open_calls -= Counter([server])

    def shun(self, server: Server) -> None:
        now = time.monotonic()
        with self._lock:
            self._shunned_until = {other: until for other, until in self._shunned_until.items() if until > now}
            self._shunned_until[server] = now + SHUN_SECONDS

    def _candidates(self, tried: Collection[Server]) -> list[Server]:
        now = time.monotonic()
        servers = self.servers
        untried = [server for server in servers if server not in tried] or servers
        return [server for server in untried if self._shunned_until.get(server, 0) <= now] or untried

    def _best(self, adapter: str, candidates: list[Server]) -> Server:
        loads = self._open_calls
        if not adapter:  # Every server has the base model.
            return min(candidates, key=lambda server: (loads[server], random.random()))
        mean_load = sum(loads[server] for server in candidates) / len(candidates)
        limit = OVERLOAD_FACTOR * mean_load + OVERLOAD_CALLS
        with_room = [server for server in candidates if loads[server] < limit]
        return max(with_room, key=lambda server: _affinity(adapter, server))


def _affinity(adapter: str, server: Server) -> bytes:
    """Rendezvous hashing: all clients agree, and a server's coming or going moves only its own adapters."""
    return hashlib.sha256(f"{server.target}\0{adapter}".encode()).digest()
