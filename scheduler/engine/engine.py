"""Keeps the replicas fed: requests to a replica, results to their streams, and a lost replica's requests to another."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import LorakeetError, NotANumberError, ResourceExhaustedError, UnavailableError
from lorakeet.common.sizes import exact_size
from lorakeet.link.plan import Capacity, Plan, Result
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.streams import MAX_BACKLOG, Stream
from lorakeet.scheduler.policy import isolation, router
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Adapter, End, Progress, Request

log = logging.getLogger(__name__)

NO_ROOM = "pinned adapters have left no room for this request's adapter; unpin some, or raise --adapter-memory"
KILLS_EXECUTORS = "this request keeps crashing executors, even when it runs alone; the executor's log has the cause"


class Engine:
    def __init__(self, staging: Staging, config: SchedulerConfig, stats: Stats) -> None:
        self.replicas: list[Replica] = []
        self.on_change: Callable[[], object] = lambda: None  # in the replicas
        self._staging, self._config, self._stats = staging, config, stats
        self._streams: dict[Request, Stream] = {}
        self._pins: dict[str, Adapter] = {}
        self._last_planner: Planner | None = None  # Its sizes stand while there is no replica.
        self._deadline: asyncio.TimerHandle | None = None  # for one to come
        self._due: set[Replica] = set()
        self._epoch = 0

    @property
    def is_serving(self) -> bool:
        return any(not replica.draining for replica in self.replicas)

    @property
    def max_context(self) -> int:
        return max(planner.capacity.max_context for planner in self._planners())

    def attach(
        self,
        infos: Sequence[pb.ExecutorInfo],
        capacity: Capacity,
        send: Callable[[Plan], None],
        dismiss: Callable[[], None],
    ) -> Replica:
        self._epoch += 1
        planner = self._last_planner = Planner(capacity, self._epoch, self._stats.events)
        self.replicas.append(replica := Replica(infos, planner, self._config.plans_in_flight, send, dismiss))
        for adapter in self._pins.values():
            if planner.lora.can_ever_hold(adapter):
                planner.lora.pin(adapter)
            else:
                log.warning("The pinned adapter %s does not fit this executor's pool.", adapter.digest)
        self._pump_soon(replica)
        self._replicas_changed()
        return replica

    def drain(self, replica: Replica) -> None:
        """It takes no new requests, and is dismissed when it has none left."""
        replica.draining = True
        self._pump_soon(replica)
        self._replicas_changed()

    def detach(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        replica.let_go()
        present = {request for flight in replica.planner.flights for _, request in flight.work}
        guilty = isolation.blame(list(present))
        for request, stream in list(self._streams.items()):
            if stream.replica is replica:
                self._stats.events["replays"] += request.row is not None
                stream.replica = None
                request.unplace()
                if request in guilty:
                    self._close(request).fail(LorakeetError(KILLS_EXECUTORS))
        self._replicas_changed()

    def fail_all(self, cause: str) -> None:
        for request in list(self._streams):
            self._abort(request, UnavailableError(cause))

    def submit(self, request: Request, stream: Stream) -> None:
        """The stream's lease is released as soon as the request ends, however slowly its client reads."""
        self._planners()
        if request.adapter:
            self.check_fit(request.adapter.digest, request.adapter.size)
        if stream.advisor:
            stream.advisor.advise(request, None, 0)
        self._streams[request] = stream
        self._place(request)

    def cancel(self, request: Request) -> None:
        if request in self._streams and (replica := self._close(request).replica):
            replica.planner.end(request, End.CANCELLED)
            self._pump_soon(replica)

    def check_fit(self, digest: str, size: int) -> None:
        lora = max((planner.lora for planner in self._planners()), key=lambda lora: lora.tier.capacity)
        if (needed := lora.footprint(size)) > (room := lora.tier.room_beside_pins(digest)):
            beside = f", of which pins leave {exact_size(room)}" if room < lora.tier.capacity else ""
            raise ResourceExhaustedError(
                f"the adapter has {exact_size(size)} and takes {exact_size(needed)} in pages, but the pool has "
                f"{exact_size(lora.tier.capacity)}{beside}; {'unpin some, or ' * bool(beside)}raise --adapter-memory"
            )

    def pin(self, adapter: Adapter) -> None:
        self._pins[adapter.digest] = adapter
        for planner in self._planners():
            if planner.lora.can_ever_hold(adapter):
                planner.lora.pin(adapter)
        self._pump_soon(*self.replicas)

    def unpin(self, digest: str) -> None:
        del self._pins[digest]
        for planner in (*(replica.planner for replica in self.replicas), self._last_planner):
            if planner:
                planner.lora.unpin(digest)
        self._pump_soon(*self.replicas)

    def is_resident(self, digest: str) -> bool:
        return any(digest in replica.planner.lora.tier for replica in self.replicas)

    def receive(self, replica: Replica, result: Result) -> None:
        updates, room = replica.apply(result), replica.draft_room
        for progress in updates:
            if not progress.end and (advisor := self._streams[progress.request].advisor):
                try:
                    advisor.advise(progress.request, progress, room)
                    if progress.end:
                        replica.planner.end(progress.request, progress.end)
                except LorakeetError as error:
                    self._abort(progress.request, error)
        self._pump(replica)  # First, so that the executor is not kept waiting.
        for progress in updates:
            if stream := self._streams.get(progress.request):
                self._deliver(progress, stream)
        replica.report(result)
        if not replica.planner.flights:
            replica.planner.check()

    def _deliver(self, progress: Progress, stream: Stream) -> None:
        request = progress.request
        if progress.end is End.NOT_A_NUMBER:
            self._close(request).fail(NotANumberError())
            return
        self._stats.count_tokens(progress, stream)
        stream.put(progress)
        if progress.end:
            self._close(request)
        elif stream.backlog > MAX_BACKLOG and not stream.resume and stream.replica:
            stream.replica.planner.withdraw(request)
            cause = f"the client read nothing for {self._config.stall_timeout:g} seconds, which is --stall-timeout"
            abort = partial(self._abort, request, ResourceExhaustedError(cause))
            timer = asyncio.get_running_loop().call_later(self._config.stall_timeout, abort)
            stream.resume = partial(self._resume, request, stream, timer)

    def _resume(self, request: Request, stream: Stream, timer: asyncio.TimerHandle) -> None:
        stream.resume = None
        timer.cancel()
        if request in self._streams:
            self._place(request)

    def _place(self, request: Request) -> None:
        """Without a replica, it waits for one. A request that still has plans in flight stays where it is."""
        stream, candidates = self._streams[request], [replica for replica in self.replicas if not replica.draining]
        if not request.plans:
            stream.replica = None
            if (index := router.choose([replica.planner for replica in candidates], request)) is not None:
                stream.replica = candidates[index]
            elif candidates:
                self._close(request).fail(
                    ResourceExhaustedError("no executor has room for this request's length or adapter")
                )
        if stream.replica:
            stream.replica.planner.add(request)
            self._pump_soon(stream.replica)

    def _replicas_changed(self) -> None:
        if self.is_serving:
            self._reroute_waiting()
        if self._deadline and self.is_serving:
            self._deadline.cancel()
            self._deadline = None
        elif not self._deadline and not self.is_serving:
            self._deadline = asyncio.get_running_loop().call_later(self._config.executor_wait, self._give_up)
        self.on_change()

    def _reroute_waiting(self) -> None:
        free = [request for request, stream in self._streams.items() if request.row is None and not stream.resume]
        for request in free:
            if replica := self._streams[request].replica:
                replica.planner.withdraw(request)
        for request in free:
            self._place(request)

    def _give_up(self) -> None:
        cause = f"no executor has returned within {self._config.executor_wait:g} seconds; retry the request"
        log.error("No executor has returned within %g seconds. Calls fail until one does.", self._config.executor_wait)
        self._last_planner = None
        for request, stream in list(self._streams.items()):
            if stream.replica is None:
                self._close(request).fail(UnavailableError(cause))

    def _planners(self) -> list[Planner]:
        if self._last_planner is None:
            raise UnavailableError("no executor is ready; retry once the health service says SERVING")
        return [replica.planner for replica in self.replicas] or [self._last_planner]

    def _abort(self, request: Request, error: LorakeetError) -> None:
        if stream := self._streams.get(request):
            self.cancel(request)
            stream.fail(error)

    def _close(self, request: Request) -> Stream:
        stream = self._streams.pop(request)
        if stream.lease:
            stream.lease.release()
        if stream.resume:
            stream.resume()
        return stream

    def _pump_soon(self, *replicas: Replica) -> None:
        """Requests that arrive together then share a plan."""
        for replica in set(replicas) - self._due:
            self._due.add(replica)
            asyncio.get_running_loop().call_soon(self._pump, replica)

    def _pump(self, replica: Replica) -> None:
        self._due.discard(replica)
        if replica not in self.replicas:
            return
        planner = replica.planner
        if not planner.waiting and not replica.draining and len(planner.running) < planner.capacity.rows:
            self._take_over_waiting(replica)
        replica.pump(self._staging, self._streams)
        while planner.turned_away:
            self._close(planner.turned_away.pop()).fail(ResourceExhaustedError(NO_ROOM))
        if replica.draining and not planner.flights and not router.load_of(planner):
            replica.dismiss()

    def _take_over_waiting(self, idle: Replica) -> None:
        """Requests are routed as they arrive, and a queue may since have stopped moving."""
        busiest = max((replica.planner for replica in self.replicas), key=lambda planner: len(planner.waiting))
        if idle.planner.running and len(busiest.waiting) <= busiest.capacity.rows // 8:
            return
        excess = max(0, (router.load_of(busiest) - router.load_of(idle.planner)) // 2)
        movable = (r for r in reversed(list(busiest.waiting)) if r.row is None and router.can_serve(idle.planner, r))
        for request in islice(movable, excess):
            busiest.withdraw(request)
            self._streams[request].replica = idle
            idle.planner.add(request)
