"""The executor's end of its one stream to the scheduler."""

import contextlib
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

import grpc

from lorakeet.common.config import PROTOCOL_VERSION, ExecutorConfig
from lorakeet.common.credentials import read_file, read_secret
from lorakeet.common.errors import StartupError
from lorakeet.link import wire
from lorakeet.link.plan import Masks, Plan
from lorakeet.link.shared_memory import ArrivingTensors
from lorakeet.protos import executor_pb2 as pb
from lorakeet.protos.executor_pb2_grpc import ExecutorServiceStub

log = logging.getLogger(__name__)

CHANNEL_OPTIONS = (
    *wire.LINK_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Pings notice a scheduler's host that vanishes without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
HEARTBEAT_SECONDS = 0.5
REDIAL_SECONDS = 0.1
DIALS_BEFORE_FIRST_WARNING = 100
DIALS_BETWEEN_WARNINGS = 600
FAILURE_REPORT_SECONDS = 5

MakeMessage = Callable[[], pb.AttachRequest]


class ReceivedPlan(NamedTuple):
    plan: Plan
    tensors: dict[int, bytearray]  # by their handles' offsets. None are sent to an executor that shares memory.
    masks: queue.SimpleQueue[Masks]  # They arrive here later, if the plan has masked rows.


class Link:
    """The stream to the scheduler. Other threads encode and decode its messages, while the main one runs kernels."""

    def __init__(self, config: ExecutorConfig) -> None:
        self.copy_tensors = ArrivingTensors()  # what the plans' copies read, if this executor shares no memory
        self._address = config.scheduler
        self._metadata = _call_metadata(config)
        self._stub = ExecutorServiceStub(_open_channel(config))
        self._outbox: queue.SimpleQueue[MakeMessage] = queue.SimpleQueue()
        self._waiter = ThreadPoolExecutor(1, "device-waiter")
        self._assignments: queue.SimpleQueue[pb.Assignment] = queue.SimpleQueue()
        self._plans: queue.SimpleQueue[ReceivedPlan] = queue.SimpleQueue()

    def wait_for_settings(self) -> pb.Settings:
        """Dials until a scheduler answers, and returns the settings that it was started with."""
        dials = 0
        while True:
            try:
                settings: pb.Settings = self._stub.GetSettings(pb.GetSettingsRequest(), metadata=self._metadata)
                return settings
            except grpc.RpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise StartupError(_refusal(error)) from error
                if dials % DIALS_BETWEEN_WARNINGS == DIALS_BEFORE_FIRST_WARNING:
                    log.warning("Still dialling the scheduler at %s: %s", self._address, error.details())
            dials += 1
            time.sleep(REDIAL_SECONDS)

    def listen_for_peers(self) -> socket.socket:
        """Opens a port for the replica's other executors, on the address from which this host reaches the scheduler."""
        if self._address.startswith("unix:"):
            return socket.create_server(("127.0.0.1", 0))
        host, _, port = self._address.rpartition(":")
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
        family, kind, _, _, scheduler_address = candidates[0]
        with socket.socket(family, kind) as probe:
            probe.connect(scheduler_address)  # For UDP this sends nothing, and only looks up the route.
            own_host = probe.getsockname()[0]
        return socket.create_server((own_host, 0), family=family)

    def attach(self, join: pb.Join, on_serving: Callable[[], None], on_close: Callable[[str], NoReturn]) -> None:
        """Opens the stream, with `join` as its first message.

        `on_serving` is called once requests can reach this executor. `on_close` is called when the stream ends, with
        the scheduler's refusal or "". Both run on the reading thread, because the main one may be stuck.
        """
        self.send(pb.AttachRequest(join=join))
        responses = self._stub.Attach(self._outgoing(), metadata=self._metadata)
        threading.Thread(target=self._read, args=(responses, on_serving, on_close), daemon=True).start()

    def send(self, message: pb.AttachRequest) -> None:
        self.send_later(lambda: message)

    def send_later(self, make_message: MakeMessage) -> None:
        """Queues a message that the sending thread makes. That thread also sends heartbeats, so it must not wait."""
        self._outbox.put(make_message)

    def send_when_ready(self, make_message: MakeMessage) -> None:
        """Queues a message whose making waits for the device. Such messages keep their order, and others pass them."""
        making = self._waiter.submit(make_message)
        making.add_done_callback(lambda made: self.send_later(made.result))

    def ask_to_leave(self) -> None:
        """Asks the scheduler to finish this replica's requests, and then to close the stream."""
        self.send(pb.AttachRequest(leave=True))

    def report_failure(self, cause: str) -> None:
        """Tells the scheduler why this executor cannot start. Returns once the scheduler knows, or cannot be told."""
        messages = iter([pb.AttachRequest(failure=cause)])
        with contextlib.suppress(grpc.RpcError):
            for _ in self._stub.Attach(messages, timeout=FAILURE_REPORT_SECONDS, metadata=self._metadata):
                pass

    def receive_assignment(self) -> pb.Assignment:
        """Waits until the scheduler has given this executor a rank in a replica."""
        return self._assignments.get()

    def receive_plan(self) -> ReceivedPlan:
        """Waits for the next plan."""
        return self._plans.get()

    def _outgoing(self) -> Iterator[pb.AttachRequest]:
        while True:
            try:
                make_message = self._outbox.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                yield pb.AttachRequest(heartbeat=True)
            else:
                yield make_message()

    def _read(
        self,
        responses: Iterator[pb.AttachResponse],
        on_serving: Callable[[], None],
        on_close: Callable[[str], NoReturn],
    ) -> None:
        refusal = ""
        try:
            self._dispatch(responses, on_serving)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                refusal = _refusal(error)
        finally:
            on_close(refusal)

    def _dispatch(self, responses: Iterator[pb.AttachResponse], on_serving: Callable[[], None]) -> None:
        tensors: dict[int, bytearray] = {}  # for the next plan
        masks: queue.SimpleQueue[Masks] = queue.SimpleQueue()  # for the last one
        for response in responses:
            match response.WhichOneof("message"):
                case "plan":
                    masks = queue.SimpleQueue()
                    self._plans.put(ReceivedPlan(wire.decode_plan(response.plan), tensors, masks))
                    tensors = {}
                case "masks":
                    masks.put(wire.decode_masks(response.masks))
                case "piece":
                    tensor = tensors.setdefault(response.piece.offset, bytearray())
                    tensor.extend(response.piece.data)
                case "copy_piece":
                    self.copy_tensors.add(response.copy_piece.offset, response.copy_piece.data)
                case "serving":
                    on_serving()
                case "assignment":
                    self._assignments.put(response.assignment)


def _call_metadata(config: ExecutorConfig) -> tuple[tuple[str, str], ...]:
    metadata = [(wire.PROTOCOL_KEY, str(PROTOCOL_VERSION))]
    if config.executor_secret_file:
        secret = read_secret(config.executor_secret_file)
        metadata.append((wire.SECRET_KEY, secret.hex()))
    return tuple(metadata)


def _open_channel(config: ExecutorConfig) -> grpc.Channel:
    if not config.ca_cert:
        return grpc.insecure_channel(config.scheduler, CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(read_file("--ca-cert", config.ca_cert))
    return grpc.secure_channel(config.scheduler, credentials, CHANNEL_OPTIONS)


def _refusal(error: grpc.RpcError) -> str:
    return f"the scheduler refused this executor: {error.details()}"
