"""The executor's end of its one stream to the scheduler."""

import contextlib
import itertools
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import grpc

from lorakeet.common.config import PROTOCOL_VERSION, ExecutorConfig
from lorakeet.common.credentials import read_file, read_secret
from lorakeet.common.errors import StartupError
from lorakeet.link import wire
from lorakeet.protos import executor_pb2 as pb
from lorakeet.protos.executor_pb2_grpc import ExecutorServiceStub

log = logging.getLogger(__name__)

DIAL_OPTIONS = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 10_000),  # So that a scheduler's host is missed even if it vanishes silently.
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
HEARTBEAT_SECONDS = 0.5


class Link:
    """Messages are encoded and decoded on other threads, while the kernels run."""

    def __init__(self, config: ExecutorConfig) -> None:
        self._address, options = config.scheduler, (*wire.LINK_OPTIONS, *DIAL_OPTIONS)
        self._metadata = [(wire.PROTOCOL_KEY, str(PROTOCOL_VERSION))]
        if config.executor_secret_file:
            self._metadata.append((wire.SECRET_KEY, read_secret(config.executor_secret_file).hex()))
        if config.ca_cert:
            credentials = grpc.ssl_channel_credentials(read_file("--ca-cert", config.ca_cert))
            channel = grpc.secure_channel(self._address, credentials, options)
        else:
            channel = grpc.insecure_channel(self._address, options)
        self._stub = ExecutorServiceStub(channel)
        self._outbox: queue.SimpleQueue[Callable[[], pb.AttachRequest]] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def settings(self) -> pb.Settings:
        """Waits for a scheduler."""
        for attempt in itertools.count():
            try:
                settings: pb.Settings = self._stub.GetSettings(pb.GetSettingsRequest(), metadata=tuple(self._metadata))
            except grpc.RpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise StartupError(f"the scheduler refused this executor: {error.details()}") from error
                if attempt % 600 == 100:
                    log.warning("Still dialling the scheduler at %s: %s", self._address, error.details())
                time.sleep(0.1)
            else:
                break
        return settings

    def listen_for_peers(self) -> socket.socket:
        """On the address from which this host reaches the scheduler."""
        if self._address.startswith("unix:"):
            return socket.create_server(("127.0.0.1", 0))
        host, _, port = self._address.rpartition(":")
        family, kind, _, _, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)  # It only looks up the route.
            return socket.create_server((probe.getsockname()[0], 0), family=family)

    def attach(self, join: pb.Join, on_serving: Callable[[], None], on_close: Callable[[str], NoReturn]) -> None:
        """`on_close` gets the cause of a refusal, or nothing. It runs on another thread: this one may be stuck."""
        self.send(partial(pb.AttachRequest, join=join))
        responses = self._stub.Attach(self._requests(), metadata=tuple(self._metadata))
        threading.Thread(target=self._read, args=(responses, on_serving, on_close), daemon=True).start()

    def send(self, make: Callable[[], pb.AttachRequest]) -> None:
        """`make` is called on the sending thread, so it may wait for the device."""
        self._outbox.put(make)

    def report_failure(self, cause: str) -> None:
        """Returns once the scheduler has it, or cannot be told."""
        with contextlib.suppress(grpc.RpcError):
            list(self._stub.Attach(iter([pb.AttachRequest(failure=cause)]), timeout=5, metadata=tuple(self._metadata)))

    def receive(self) -> Any:
        """The assignment, and from then on each plan with the bytes that came for it, by their handles' offsets."""
        return self._inbox.get()

    def _requests(self) -> Iterator[pb.AttachRequest]:
        while True:
            try:
                yield self._outbox.get(timeout=HEARTBEAT_SECONDS)()
            except queue.Empty:
                yield pb.AttachRequest(heartbeat=True)

    def _read(
        self,
        responses: Iterator[pb.AttachResponse],
        on_serving: Callable[[], None],
        on_close: Callable[[str], NoReturn],
    ) -> None:
        pieces: dict[int, bytearray] = {}
        refusal = ""
        try:
            for response in responses:
                if response.HasField("plan"):
                    self._inbox.put((wire.decode_plan(response.plan), pieces))
                    pieces = {}
                elif response.HasField("piece"):
                    pieces.setdefault(response.piece.offset, bytearray()).extend(response.piece.data)
                elif response.serving:
                    on_serving()
                else:
                    self._inbox.put(response.assignment)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                refusal = f"the scheduler refused this executor: {error.details()}"
        finally:
            on_close(refusal)
