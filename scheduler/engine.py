"""The loop that keeps an executor fed: results in, plans out, tokens on to their streams."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from lorakeet.errors import LorakeetError, NotANumberError, ResourceExhaustedError, UnavailableError
from lorakeet.plan import Capacity, Plan, Result
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.staging import Lease, Staging
from lorakeet.scheduler.attachments import Attachment
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Adapter, End, Progress, Request
from lorakeet.sizes import exact_size

log = logging.getLogger(__name__)

REPORT_SECONDS = 30


class Stream:
    """A request's output. It piles up while the client is slow, and is then sent together."""

    def __init__(self, lease: Lease | None, attachment: Attachment | None) -> None:
        self.lease, self.attachment = lease, attachment
        self._progress: list[Progress] = []
        self._error: LorakeetError | None = None
        self._arrived = asyncio.Event()

    def put(self, progress: Progress) -> None:
        self._progress.append(progress)
        self._arrived.set()

    def fail(self, error: LorakeetError) -> None:
        self._error = error
        self._arrived.set()

    async def take(self) -> list[Progress]:
        while not self._progress:
            if self._error:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        taken, self._progress = self._progress, []
        return taken


@dataclass
class Executor:
    info: pb.ExecutorInfo
    planner: Planner
    send: Callable[[Plan], None]
    reading: dict[int, list[Lease | Attachment]] = field(default_factory=dict)  # shared memory, by step


@dataclass
class Tally:
    """A stretch of continuous work, for the log."""

    steps: int = 0
    tokens: int = 0
    busy: float = 0
    idle: float = 0
    started: float = field(default_factory=time.monotonic)


class Engine:
    def __init__(self, staging: Staging, plans_in_flight: int) -> None:
        self.executor: Executor | None = None
        self._staging = staging
        self._depth = plans_in_flight
        self._streams: dict[Request, Stream] = {}
        self._pins: dict[str, Adapter] = {}
        self._epoch = 0
        self._tally: Tally | None = None
        self._pump_is_due = False

    @property
    def planner(self) -> Planner:
        if self.executor is None:
            raise UnavailableError("no executor is ready; retry once the health service says SERVING")
        return self.executor.planner

    def attach(self, info: pb.ExecutorInfo, capacity: Capacity, send: Callable[[Plan], None]) -> None:
        self._epoch += 1
        self.executor = Executor(info, Planner(capacity, self._epoch), send)
        for adapter in self._pins.values():
            if self.planner.lora.can_ever_hold(adapter):
                self.planner.lora.pin(adapter)
            else:
                log.warning("The pinned adapter %s does not fit this executor's pool.", adapter.digest)
        self._pump()

    def detach(self, reason: str) -> None:
        executor, self.executor, self._tally = self.executor, None, None
        for request in list(self._streams):
            self._close(request).fail(UnavailableError(f"{reason}; retry the request"))
        for leases in executor.reading.values() if executor else ():
            for lease in leases:
                lease.release()

    def submit(self, request: Request, lease: Lease | None, attachment: Attachment | None) -> Stream:
        """The lease is released as soon as the request ends, however slowly its client reads."""
        if request.adapter:
            self.check_fit(request.adapter.digest, request.adapter.size)
        self.planner.add(request)
        stream = self._streams[request] = Stream(lease, attachment)
        self._pump_soon()
        return stream

    async def vector_of(self, request: Request, attachment: Attachment | None) -> bytes:
        stream = self.submit(request, None, attachment)
        try:
            while not (last := (await stream.take())[-1]).end:
                pass
            return last.vector
        finally:
            self.cancel(request)

    def cancel(self, request: Request) -> None:
        if request in self._streams:
            self._close(request)
            self.planner.end(request, End.CANCELLED)
            self._pump_soon()

    def check_fit(self, digest: str, size: int) -> None:
        lora = self.planner.lora
        if (needed := lora.footprint(size)) > (room := lora.tier.room_beside_pins(digest)):
            beside = f", of which pins leave {exact_size(room)}" if room < lora.tier.capacity else ""
            raise ResourceExhaustedError(
                f"the adapter has {exact_size(size)} and takes {exact_size(needed)} in pages, but the pool has "
                f"{exact_size(lora.tier.capacity)}{beside}; {'unpin some, or ' * bool(beside)}raise --adapter-memory"
            )

    def pin(self, adapter: Adapter) -> None:
        self._pins[adapter.digest] = adapter
        self.planner.lora.pin(adapter)
        self._pump()

    def unpin(self, digest: str) -> None:
        del self._pins[digest]
        if self.executor:
            self.planner.lora.unpin(digest)
            self._pump_soon()

    def is_resident(self, digest: str) -> bool:
        return self.executor is not None and digest in self.planner.lora.tier

    def receive(self, result: Result) -> None:
        if self.executor is None or result.epoch != self._epoch:
            return
        updates = self.planner.apply(result)
        self._pump()  # First, so that the executor is not kept waiting.
        for lease in self.executor.reading.pop(result.step, ()):
            lease.release()
        for progress in updates:
            if progress.end is End.NOT_A_NUMBER:
                self._close(progress.request).fail(NotANumberError())
            elif progress.request in self._streams:
                (self._close(progress.request) if progress.end else self._streams[progress.request]).put(progress)
        self._count(result)
        if not self._streams and not self.planner.flights:
            self.planner.check()

    def _close(self, request: Request) -> Stream:
        stream = self._streams.pop(request)
        if stream.lease:
            stream.lease.release()
        return stream

    def _pump_soon(self) -> None:
        """Requests that arrive together then share a plan."""
        if not self._pump_is_due:
            self._pump_is_due = True
            asyncio.get_running_loop().call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_is_due = False
        if self.executor is None:
            return
        planner = self.executor.planner
        while len(planner.flights) < self._depth and (flight := planner.plan()):
            # Shared memory must outlast the plan that reads it, even if its request does not.
            readers = flight.admitted + ([request for _, request in flight.work] if flight.plan.encodings else [])
            attachments = filter(None, (self._streams[request].attachment for request in readers))
            leases = (self._staging.hold(adapter.digest) for adapter in flight.installed)
            self.executor.reading[flight.plan.step] = [*leases, *map(Attachment.hold, attachments)]
            self.executor.send(flight.plan)
        while planner.turned_away:
            cause = (
                "pinned adapters have left no room for this request's adapter; unpin some, or raise --adapter-memory"
            )
            self._close(planner.turned_away.pop()).fail(ResourceExhaustedError(cause))

    def _count(self, result: Result) -> None:
        if self._tally is None:
            self._tally = Tally(started=time.monotonic() - result.busy_seconds, idle=-result.idle_seconds)
        tally = self._tally
        tally.steps += 1
        tally.tokens += sum(map(len, result.tokens))
        tally.busy += result.busy_seconds
        tally.idle += result.idle_seconds
        elapsed = time.monotonic() - tally.started
        if self.planner.flights and elapsed < REPORT_SECONDS:
            return
        self._tally = None
        if elapsed >= 1:
            waited = f" The executor waited for {tally.idle / (tally.idle + tally.busy):.2%} of that time."
            # A GPU works on while its executor waits, so there the share says nothing.
            on_cpu = self.executor and self.executor.info.device == "cpu"
            log.info(
                "%d steps gave %d tokens in %.1f s.%s", tally.steps, tally.tokens, elapsed, waited if on_cpu else ""
            )
