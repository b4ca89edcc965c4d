"""The executor's end of its one stream to the scheduler."""

import queue
import threading
from collections.abc import Callable, Iterator

import grpc

from lorakeet import wire
from lorakeet.plan import Plan
from lorakeet.protos import executor_pb2 as pb
from lorakeet.protos.executor_pb2_grpc import ExecutorServiceStub

DIAL_OPTIONS = (("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 500))


class LinkClosedError(Exception):
    """The scheduler ended the stream. It has a message unless that was an orderly stop."""


class Link:
    """Messages are encoded and decoded on other threads, while the kernels run."""

    def __init__(self, address: str) -> None:
        self._outbox: queue.SimpleQueue[Callable[[], pb.AttachRequest] | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[pb.Settings | Plan | LinkClosedError] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(address, (*wire.LINK_OPTIONS, *DIAL_OPTIONS))
        requests = (make() for make in iter(self._outbox.get, None))
        responses = ExecutorServiceStub(self._channel).Attach(requests, wait_for_ready=True)
        self._reader = threading.Thread(target=self._read, args=(responses,), daemon=True)
        self._reader.start()

    def settings(self) -> pb.Settings:
        settings = self._receive()
        assert isinstance(settings, pb.Settings)
        return settings

    def next_plan(self) -> Plan:
        plan = self._receive()
        assert isinstance(plan, Plan)
        return plan

    def send(self, make: Callable[[], pb.AttachRequest]) -> None:
        """`make` is called on the sending thread, so it may wait for the device."""
        self._outbox.put(make)

    def close(self) -> None:
        self._outbox.put(None)
        self._reader.join(timeout=2)
        self._channel.close()

    def _receive(self) -> pb.Settings | Plan:
        if isinstance(message := self._inbox.get(), LinkClosedError):
            raise message
        return message

    def _read(self, responses: Iterator[pb.AttachResponse]) -> None:
        closed = LinkClosedError()
        try:
            for response in responses:
                self._inbox.put(wire.decode_plan(response.plan) if response.HasField("plan") else response.settings)
        except grpc.RpcError as error:
            closed = LinkClosedError(error.details())
        finally:
            self._inbox.put(closed)
