"""One call's way through a fleet: which servers have failed it, and when it gives up."""

import time
from contextlib import AbstractContextManager
from typing import Any

import grpc

from lorakeet.clients.fleet.addresses import Server
from lorakeet.clients.fleet.router import Router

PATIENCE_SECONDS = 30  # for which a stream that has begun waits for any server
PAUSE_SECONDS = 0.25  # between its rounds of them


class Attempts:
    def __init__(self, router: Router, adapter: str, options: dict[str, Any]) -> None:
        self._router = router
        self._adapter = adapter
        self._options = options
        timeout = options.get("timeout")
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._tried: set[Server] = set()
        self._gives_up_at = 0.0
        self._has_progressed = False  # since the last failure

    def next_server(self) -> AbstractContextManager[Server]:
        return self._router.choose(self._adapter, self._tried)

    def options(self) -> dict[str, Any]:
        """Returns the call's options. One deadline covers all of its attempts."""
        if self._deadline is None:
            return self._options
        return self._options | {"timeout": max(0, self._deadline - time.monotonic())}

    def note_progress(self) -> None:
        self._has_progressed = True

    def pass_over(self, server: Server) -> bool:
        """Notes that a server cannot answer, and tells whether any is left to try."""
        self._router.shun(server)
        self._tried.add(server)
        return not self._tried.issuperset(self._router.servers)

    def pause_after(self, server: Server, error: grpc.RpcError) -> float:
        """Returns the seconds to wait before the next attempt, or raises the error if there should be none."""
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            raise error
        if self._has_progressed:
            self._has_progressed = False
            self._tried.clear()
            if len(self._router.servers) > 1:
                self._gives_up_at = time.monotonic() + PATIENCE_SECONDS
        if self.pass_over(server):
            return 0
        if time.monotonic() >= self._gives_up_at:
            raise error
        self._tried.clear()
        return PAUSE_SECONDS
