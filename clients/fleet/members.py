"""A fleet's channels to its single servers."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from lorakeet.clients.fleet.addresses import Server
from lorakeet.clients.fleet.router import Router

Channel = TypeVar("Channel")


class Members(Generic[Channel]):
    """Opens a channel to each server when it is first used. Threads may share it."""

    def __init__(self, router: Router, open_channel: Callable[[Server], Channel]) -> None:
        self._router = router
        self._open_channel = open_channel
        self._channels: dict[Server, Channel] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def __getitem__(self, server: Server) -> Channel:
        with self._lock:
            if self._is_closed:
                raise ValueError("the channel is closed")
            if server not in self._channels:
                self._channels[server] = self._open_channel(server)
            return self._channels[server]

    def opened(self) -> list[Channel]:
        with self._lock:
            return list(self._channels.values())

    def take_departed(self) -> list[Channel]:
        """Returns, for closing, the idle channels of servers that DNS no longer lists."""
        with self._lock:
            unlisted = self._channels.keys() - self._router.servers
            return [self._channels.pop(server) for server in unlisted if not self._router.is_busy(server)]

    def take_all(self) -> list[Channel]:
        with self._lock:
            self._is_closed = True
            return list(self._channels.values())
