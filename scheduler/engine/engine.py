"""Keeps the replicas fed: requests to a replica, results to their streams, and a lost replica's requests to another."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import LorakeetError, NotANumberError, ResourceExhaustedError, UnavailableError, first_line
from lorakeet.common.sizes import exact_size
from lorakeet.link.plan import Capacity, Copied, Masks, Plan, Result
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.engine.pacing import Pacer
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.streams import MAX_BACKLOG, Stream
from lorakeet.scheduler.policy import isolation, router
from lorakeet.scheduler.policy.pending_plan import PendingPlan
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Adapter, End, Request, StepOutput

log = logging.getLogger(__name__)

NO_ROOM = "pinned adapters have left no room for this request's adapter; unpin some, or raise --adapter-memory"
NO_REPLICA_FITS = "no executor has room for this request's length or adapter"
NOT_READY = "no executor is ready; retry once the health service says SERVING"
KILLS_EXECUTORS = "this request keeps crashing executors, even when it runs alone; the executor's log has the cause"

# How long a step may wait for its masks. It is counted in ticks, so the scheduler's own pauses make no mask late.
MASK_WAIT_TICKS = 5
TICK_SECONDS = 0.001
PAUSE_POLL_SECONDS = 0.002


class Engine:
    """Runs on the event loop. It knows a request from `submit` until the request ends, fails or is cancelled."""

    def __init__(self, staging: Staging, config: SchedulerConfig, stats: Stats) -> None:
        self.replicas: list[Replica] = []
        self.on_change: Callable[[], object] = lambda: None  # called when a replica comes, drains or goes
        self.is_paused = False
        self._staging = staging
        self._config = config
        self._stats = stats
        self._streams: dict[Request, Stream] = {}
        self._pacer = Pacer(self._flush)
        self._pins: dict[str, Adapter] = {}  # by digest
        self._last_planner: Planner | None = None  # Requests are checked against its sizes while there is no replica.
        self._outage_timer: asyncio.TimerHandle | None = None  # runs while no replica serves
        self._due: set[Replica] = set()  # that will be fed in the event loop's next turn
        self._holds_plans = False
        self._mask_timers: dict[Replica, asyncio.Task[None]] = {}  # for those whose executors may be waiting for masks
        self._epoch = 0

    @property
    def is_serving(self) -> bool:
        return any(not replica.draining for replica in self.replicas)

    @property
    def max_context(self) -> int:
        return max(planner.capacity.max_context for planner in self._planners())

    # Requests come and go.

    def submit(self, request: Request, stream: Stream) -> None:
        """Starts a request. Its stream's lease is released as soon as it ends, however slowly its client reads."""
        if self._last_planner is None:
            raise UnavailableError(NOT_READY)
        if request.adapter:
            self.check_fit(request.adapter.digest, request.adapter.size)
        if stream.guide:
            stream.guide.start(request)
        request.may_cruise = stream.guide is None
        request.watched_ids = stream.lookout or ()
        self._streams[request] = stream
        self._route(request)

    def cancel(self, request: Request) -> None:
        if request not in self._streams:
            return
        replica = self._close(request).replica
        if replica:
            replica.planner.end(request, End.CANCELLED)
            self._feed_soon(replica)

    def fail_all(self, cause: str) -> None:
        for request in list(self._streams):
            self._abort(request, UnavailableError(cause))

    def _route(self, request: Request) -> None:
        """Queues a request on a replica. While none serves, the request waits here for one."""
        stream = self._streams[request]
        if request.seat is None:  # Otherwise a pending plan still includes it, so it stays where it is.
            stream.replica = self._choose_replica(request)
        if stream.replica:
            stream.replica.planner.add(request)
            self._feed_soon(stream.replica)
        elif self.is_serving:
            self._close(request).fail(ResourceExhaustedError(NO_REPLICA_FITS))

    def _choose_replica(self, request: Request) -> Replica | None:
        candidates = [replica for replica in self.replicas if not replica.draining]
        index = router.choose([replica.planner for replica in candidates], request)
        if index is None:
            return None
        return candidates[index]

    def _abort(self, request: Request, error: LorakeetError) -> None:
        """Fails a request that a planner may still hold."""
        stream = self._streams.get(request)
        if stream:
            self.cancel(request)
            stream.fail(error)

    def _close(self, request: Request) -> Stream:
        """Forgets a request, and returns its stream."""
        stream = self._streams.pop(request)
        self._pacer.send_now(stream)
        if stream.lease:
            stream.lease.release()
        stream.resume()
        return stream

    # Plans go out.

    @contextmanager
    def hold_plans(self) -> Iterator[None]:
        """Sends no new plan for as long as the context lasts, which leaves the event loop to other work."""
        self._holds_plans = True
        try:
            yield
        finally:
            self._holds_plans = False
            for replica in self.replicas:
                self._feed_soon(replica)

    async def pause(self) -> None:
        """Sends no plan until `resume`, and waits for those that are pending. Requests keep their seats."""
        self.is_paused = True
        log.info("Paused. No request runs until Resume is called.")
        while self.is_paused and any(replica.planner.pending_plans for replica in self.replicas):  # noqa: ASYNC110
            await asyncio.sleep(PAUSE_POLL_SECONDS)

    def resume(self) -> None:
        if self.is_paused:
            log.info("Resumed.")
        self.is_paused = False
        for replica in self.replicas:
            self._feed_soon(replica)

    def _feed_soon(self, replica: Replica) -> None:
        """Feeds a replica in the event loop's next turn, so that requests which arrive together share a plan."""
        if replica not in self._due:
            self._due.add(replica)
            asyncio.get_running_loop().call_soon(self._feed, replica)

    def _feed(self, replica: Replica) -> None:
        """Sends a replica the masks that it lacks, and as many plans as it should have pending."""
        self._due.discard(replica)
        if replica not in self.replicas:
            return
        if replica.send_masks_if_complete():
            self._stop_mask_timer(replica)
        if not self._holds_plans and not self.is_paused:
            self._send_plans(replica)
        if replica.waits_for_masks and replica not in self._mask_timers:
            self._mask_timers[replica] = asyncio.create_task(self._give_up_on_masks(replica))

    def _send_plans(self, replica: Replica) -> None:
        planner = replica.planner
        if replica.has_spare_rows:
            self._steal_work(replica)
        for pending in replica.send_plans(self._staging, lambda request: self._streams[request].attachment):
            self._note_admissions(pending)
        while planner.rejected:
            self._close(planner.rejected.pop()).fail(ResourceExhaustedError(NO_ROOM))
        if replica.draining and replica.is_idle:
            replica.dismiss()

    def _note_admissions(self, pending: PendingPlan) -> None:
        cold_digests = {load.adapter.digest for load in pending.loads}
        for request in pending.admitted:
            timeline = self._streams[request].timeline
            timeline.note_seat()
            if request.adapter and request.adapter.digest in cold_digests:
                cold_digests.remove(request.adapter.digest)
                timeline.cold_loads += 1

    async def _give_up_on_masks(self, replica: Replica) -> None:
        """Lets a step go on without the masks that are late, whose requests then sit plans out until those come."""
        await asyncio.sleep(replica.least_step_seconds)
        for _ in range(MASK_WAIT_TICKS):
            await asyncio.sleep(TICK_SECONDS)
        del self._mask_timers[replica]
        replica.send_masks()
        self._feed(replica)

    def _stop_mask_timer(self, replica: Replica) -> None:
        timer = self._mask_timers.pop(replica, None)
        if timer:
            timer.cancel()

    def _steal_work(self, thief: Replica) -> None:
        """Moves waiting requests from the longest queue, which may have stopped moving since they were routed."""
        busiest = max(self.replicas, key=lambda replica: len(replica.planner.waiting))
        for request in router.requests_to_steal(thief=thief.planner, busiest=busiest.planner):
            busiest.planner.withdraw(request)
            self._streams[request].replica = thief
            thief.planner.add(request)

    # Results come back.

    def receive(self, replica: Replica, result: Result) -> None:
        outputs = replica.apply(result)
        updating = self._update_guides(replica, outputs)
        self._feed(replica)  # before the streams, so that the executor is not kept waiting
        for output in outputs:
            stream = self._streams.get(output.request)
            if stream and output.request not in updating:
                self._deliver(output, stream)
        self._give_turns()
        replica.log_throughput(result)
        if not replica.planner.pending_plans and not self._holds_plans:
            replica.planner.check()

    def end_copy(self, replica: Replica, copied: Copied) -> None:
        """Takes in the end of an adapter's copy on all of a replica's executors."""
        for request in replica.planner.running_with(copied.slot):
            self._streams[request].timeline.note_copy_end()
        for request in replica.end_copy(copied):
            self._abort(request, LorakeetError(f"an executor could not copy the request's adapter: {copied.failure}"))
        self._feed(replica)

    def _update_guides(self, replica: Replica, outputs: Sequence[StepOutput]) -> set[Request]:
        """Returns the requests whose updates go on. Their outputs are delivered when those are done."""
        updating = set()
        draft_budget = replica.draft_budget
        for output in outputs:
            if output.end:
                continue
            request = output.request
            guide = self._streams[request].guide
            if guide is None:
                continue
            try:
                update = guide.update(request, output, draft_budget)
            except LorakeetError as error:
                self._abort(request, error)
                continue
            except BaseException as error:  # such as a panic in Rust, which must end only its own request
                self._abort_for_a_fault(request, error)
                continue
            if update:
                updating.add(request)
                update.add_done_callback(partial(self._finish_update, output))
            elif output.end:
                replica.planner.end(request, output.end)
        return updating

    def _finish_update(self, output: StepOutput, update: asyncio.Future[None]) -> None:
        request = output.request
        error = None if update.cancelled() else update.exception()
        if isinstance(error, LorakeetError):
            self._abort(request, error)
        elif error:
            self._abort_for_a_fault(request, error)
        stream = self._streams.get(request)
        if stream is None:
            return
        replica = stream.replica  # The request may have moved meanwhile.
        if replica:
            if output.end:
                replica.planner.end(request, output.end)
            self._feed_soon(replica)
        self._deliver(output, stream)
        self._give_turns()

    def _abort_for_a_fault(self, request: Request, error: BaseException) -> None:
        log.error("A decoding guide failed unexpectedly.", exc_info=error)
        self._abort(request, LorakeetError(f"the request's decoding guide failed: {first_line(error)}"))

    def _deliver(self, output: StepOutput, stream: Stream) -> None:
        request = output.request
        if output.end is End.NOT_A_NUMBER:
            self._close(request).fail(NotANumberError())
            return
        stream.held.append(output)
        if output.end:
            self._close(request)
            return
        is_first = stream.timeline.first_token_at is None
        may_be_last = stream.lookout and stream.lookout.sees_one(request.progress.tokens, len(output.tokens))
        if is_first or may_be_last:
            self._pacer.send_now(stream)
        else:
            self._pacer.line_up(stream)

    def _flush(self, stream: Stream) -> None:
        request = stream.held[0].request
        request.seal_output()
        self._stats.count_tokens(stream)
        stream.flush()
        if stream.backlog > MAX_BACKLOG and request in self._streams:
            self._hold_back(request, stream)

    def _give_turns(self) -> None:
        self._pacer.give_turns(running=sum(len(replica.planner.running) for replica in self.replicas))

    def _hold_back(self, request: Request, stream: Stream) -> None:
        """Takes a request off its replica until its slow client reads again, and fails it if that takes too long."""
        if stream.is_paused or stream.replica is None:
            return
        stream.replica.planner.withdraw(request)
        self._feed_soon(stream.replica)
        timeout = self._config.stall_timeout
        error = ResourceExhaustedError(f"the client read nothing for {timeout:g} seconds, which is --stall-timeout")
        timer = asyncio.get_running_loop().call_later(timeout, self._abort, request, error)

        def on_resume() -> None:
            timer.cancel()
            if request in self._streams:
                self._route(request)

        stream.pause(on_resume)

    # Replicas come and go.

    def attach(
        self,
        infos: Sequence[pb.ExecutorInfo],
        capacity: Capacity,
        send: Callable[[Plan | Masks], None],
        dismiss: Callable[[], None],
    ) -> Replica:
        self._epoch += 1
        planner = Planner(capacity, self._epoch, self._stats.events)
        for adapter in self._pins.values():
            if planner.memory.lora.can_ever_hold(adapter):
                planner.memory.lora.pin(adapter)
            else:
                log.warning("The pinned adapter %s does not fit this executor's pool.", adapter.digest)
        replica = Replica(infos, planner, depth=self._config.plans_in_flight, send=send, dismiss=dismiss)
        self.replicas.append(replica)
        self._last_planner = planner
        self._feed_soon(replica)
        self._replicas_changed()
        return replica

    def drain(self, replica: Replica) -> None:
        """Gives a replica no new requests, and dismisses it when it has none left."""
        replica.draining = True
        self._feed_soon(replica)
        self._replicas_changed()

    def detach(self, replica: Replica) -> None:
        """Forgets a replica that is gone. Its requests are replayed elsewhere, unless they are what crashed it."""
        self.replicas.remove(replica)
        self._stop_mask_timer(replica)
        replica.release_shared_memory()
        must_fail = isolation.record_crash(replica.planner.pending_requests())
        for request, stream in list(self._streams.items()):
            if stream.replica is not replica:
                continue
            if request.seat:
                self._stats.events["replays"] += 1
            request.seat = None
            stream.replica = None
            if request in must_fail:
                self._close(request).fail(LorakeetError(KILLS_EXECUTORS))
        self._replicas_changed()

    def _replicas_changed(self) -> None:
        if self.is_serving:
            self._reroute_waiting()
            if self._outage_timer:
                self._outage_timer.cancel()
                self._outage_timer = None
        elif self._outage_timer is None:
            self._outage_timer = asyncio.get_running_loop().call_later(self._config.executor_wait, self._give_up)
        self.on_change()

    def _reroute_waiting(self) -> None:
        waiting = []
        for request, stream in self._streams.items():
            if request.seat or stream.is_paused:
                continue
            waiting.append(request)
            if stream.replica:
                stream.replica.planner.withdraw(request)
        # Only now do the replicas' loads leave out the requests that are to be routed.
        for request in waiting:
            self._route(request)

    def _give_up(self) -> None:
        """Fails the requests that wait for a replica, and refuses new ones until a replica comes."""
        seconds = self._config.executor_wait
        log.error("No executor has returned within %g seconds. Calls fail until one does.", seconds)
        self._last_planner = None
        cause = f"no executor has returned within {seconds:g} seconds; retry the request"
        for request, stream in list(self._streams.items()):
            if stream.replica is None:
                self._close(request).fail(UnavailableError(cause))

    def _planners(self) -> list[Planner]:
        """Returns the planners whose sizes say what can be served."""
        if self._last_planner is None:
            raise UnavailableError(NOT_READY)
        if not self.replicas:
            return [self._last_planner]
        return [replica.planner for replica in self.replicas]

    # Adapters are pinned in the replicas' pools.

    def check_fit(self, digest: str, size: int) -> None:
        """Refuses an adapter of `size` bytes unless it fits the largest pool, beside the pinned adapters."""
        pools = [planner.memory.lora for planner in self._planners()]
        largest = max(pools, key=lambda pool: pool.tier.capacity)
        needed = largest.footprint(size)
        room = largest.tier.room_beside_pins(digest)
        if needed <= room:
            return
        problem = (
            f"the adapter has {exact_size(size)} and takes {exact_size(needed)} in pages, "
            f"but the pool has {exact_size(largest.tier.capacity)}"
        )
        if room < largest.tier.capacity:
            raise ResourceExhaustedError(
                f"{problem}, of which pins leave {exact_size(room)}; unpin some, or raise --adapter-memory"
            )
        raise ResourceExhaustedError(f"{problem}; raise --adapter-memory")

    def pin(self, adapter: Adapter) -> None:
        self._pins[adapter.digest] = adapter
        for planner in self._planners():
            if planner.memory.lora.can_ever_hold(adapter):
                planner.memory.lora.pin(adapter)
        for replica in self.replicas:
            self._feed_soon(replica)

    def unpin(self, digest: str) -> None:
        del self._pins[digest]
        if self._last_planner:
            self._last_planner.memory.lora.unpin(digest)
        for replica in self.replicas:
            replica.planner.memory.lora.unpin(digest)
            self._feed_soon(replica)

    def set_retired(self, digest: str, is_retired: bool) -> None:
        for replica in self.replicas:
            replica.planner.memory.lora.tier.set_retired(digest, is_retired)

    def is_resident(self, digest: str) -> bool:
        return any(replica.planner.memory.lora.is_ready(digest) for replica in self.replicas)
