"""Continuous batching for one replica: `plan` decides a step, and `apply` takes in its result.

A step has a budget of tokens. It goes first to decoding: one token for each request whose computed length has caught
up with its length. The rest goes to prefills, in fair turns between tenants, and that is also when waiting requests
are admitted. The next step can be planned before the last one's result is known.

A mask depends on the token before it, so a plan's masks follow it, while its forward pass runs. No further step is
planned until they have been taken, since only then is it certain which requests get a token.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from math import ceil
from typing import NamedTuple

from lorakeet.link.plan import Capacity, Plan, Result
from lorakeet.scheduler.policy import isolation, shares
from lorakeet.scheduler.policy.admission import Admitter
from lorakeet.scheduler.policy.memory import ReplicaMemory
from lorakeet.scheduler.policy.pending_plan import PendingPlan
from lorakeet.scheduler.policy.queue import RequestQueue, by_arrival
from lorakeet.scheduler.policy.request import End, Request, Seat, StepOutput
from lorakeet.scheduler.policy.shares import Preemption


class AfterDecodes(NamedTuple):
    """What the decodes of a step leave for its prefills."""

    prefilling: dict[str, list[Request]]  # by tenant: the running requests that have several tokens to run
    out_of_pages: bool


class Planner:
    def __init__(self, capacity: Capacity, epoch: int = 0, events: Counter[str] | None = None) -> None:
        self.capacity = capacity
        self.events = Counter[str]() if events is None else events
        self.memory = ReplicaMemory(capacity, self.events)
        self.waiting = RequestQueue()
        self.running: list[Request] = []  # oldest first
        self.pending_plans: deque[PendingPlan] = deque()  # made and not yet answered, oldest first
        self.rejected: list[Request] = []  # ended by `plan` with NO_ROOM, for the caller to collect
        self._stopped: set[Request] = set()  # ended or preempted, but a pending plan still uses their seats
        self._preemptors: dict[Request, None] = {}  # an ordered set of the requests that room was made for
        self._quarantined: deque[Request] = deque()  # that may be crashing executors: see isolation.py
        self._epoch = epoch
        self._step = 0

    # Requests come and go.

    def add(self, request: Request) -> None:
        """Queues a request, whose prompt and `max_tokens` must fit the context."""
        self.waiting.add(request)
        if isolation.is_quarantined(request):
            self._quarantined.append(request)

    def withdraw(self, request: Request) -> None:
        """Takes a request out. It keeps its tokens, also those of pending plans, and may be added again."""
        self._dequeue(request)
        if request in self._quarantined:
            self._quarantined.remove(request)
        if self._is_running(request):
            self._stop(request)

    def end(self, request: Request, end: End) -> None:
        if request.progress.end is None:
            request.progress.end = end
            self.withdraw(request)

    # A step is planned.

    @property
    def plan_without_masks(self) -> PendingPlan | None:
        """The newest plan, if its masks have yet to be taken."""
        if self.pending_plans and self.pending_plans[-1].masked:
            return self.pending_plans[-1]
        return None

    def plan(self) -> PendingPlan | None:
        """Decides the next step. Returns None if nothing can run now."""
        if self.plan_without_masks:
            return None
        if self._quarantined:
            return self._plan_with_quarantine()
        return self._plan_step(solo=None)

    def _plan_step(self, solo: Request | None) -> PendingPlan | None:
        pending = PendingPlan(Plan(self._epoch, self._step), self.memory, solo)
        self.memory.lora.begin_plan()
        self.memory.features.begin_plan()

        self._rebalance_rows()
        after_decodes = self._schedule_decodes(pending)
        if after_decodes.prefilling or self.waiting:
            self._charge_for_decodes(pending, after_decodes.prefilling)
            self._schedule_prefills(pending, after_decodes)
        else:
            self.waiting.reset_virtual_times()

        pending.finish()
        if pending.is_empty:
            return None
        self.pending_plans.append(pending)
        self._step += 1
        return pending

    def _rebalance_rows(self) -> None:
        """When every row is taken, preempts tenants that hold more than their share of rows."""
        if not self.waiting:
            return
        if self.memory.free_rows:
            return
        if self._stopped:  # A row will soon be free.
            return
        for preemption in shares.preemptions_for_rows(self.running, self.waiting.by_tenant):
            self._carry_out(preemption)

    def _schedule_decodes(self, pending: PendingPlan) -> AfterDecodes:
        """Gives each request that has caught up its next token, oldest request first."""
        prefilling: defaultdict[str, list[Request]] = defaultdict(list)
        has_windows = self.capacity.window_groups > 0
        # A pipeline spreads its rows over as many plans as it has stages, so that every stage has work.
        max_decodes = ceil(len(self.running) / self.capacity.stages)

        for request in self._running_for(pending):
            seat = request.seat
            if seat is None:  # It was preempted earlier in this loop.
                continue
            if seat.cruise and seat.computed < seat.cruise.until and pending.budget:
                pending.schedule(request, seat, seat.slot, count=1, scored=0, samples=1)
                continue

            count = request.runnable_tokens()
            if count == 0:
                self._schedule_late_draw(pending, request)
                continue
            if has_windows and not self._slide_window(request):
                return AfterDecodes(prefilling, out_of_pages=True)
            if count > 1:
                prefilling[request.tenant].append(request)
                continue
            if pending.budget == 0 or len(pending.requests) >= max_decodes:
                continue
            if not self._is_running(request):
                continue

            if request.guidance.draft:
                spare_budget = max(0, pending.budget - len(self.running))
                count += min(len(request.guidance.draft), spare_budget)
                if seat.restart_at:
                    count = min(count, seat.restart_at - seat.computed)
            end = seat.computed + count
            if end > seat.room and not self._grow(request, seat, end):
                return AfterDecodes(prefilling, out_of_pages=True)
            pending.add_chunk(request, seat, count)

        return AfterDecodes(prefilling, out_of_pages=False)

    def _schedule_late_draw(self, pending: PendingPlan, request: Request) -> None:
        """Lets a request make the draw that it owes, if its mask has come. Until then, no plan waits for it again."""
        seat = request.seat
        if seat is None or not seat.owes_draw or request in self._stopped:
            return
        if request.guidance.mask and pending.budget:
            pending.add_late_draw(request, seat)

    def _slide_window(self, request: Request) -> bool:
        """Moves a request's window up to its next token. Returns False if there is no page for that token now."""
        seat = request.seat
        if seat is None or request in self._stopped:  # It was preempted earlier in this plan.
            return True
        self.memory.tables.slide(request, seat)
        # Even a prompt can be short of pages, since those that it shares with others free nothing.
        return seat.computed < seat.room or self._grow(request, seat, seat.computed + 1)

    def _grow(self, request: Request, seat: Seat, tokens: int) -> bool:
        """Gives a running request pages for a length of `tokens`. Returns False if it must wait, or was preempted."""
        missing = self.memory.tables.count_missing(seat, tokens)
        self._preempt_for_pages(request, missing)
        if self.memory.pages.available < missing or not self._is_running(request):
            return False
        self.memory.tables.grow(seat, tokens)
        return True

    def _charge_for_decodes(self, pending: PendingPlan, prefilling_tenants: Iterable[str]) -> None:
        """Counts the decoded tokens against their tenants, but only while tenants compete for the budget."""
        decoding = pending.requests
        decoding_tenants = {request.tenant for request in decoding}
        tenants = decoding_tenants.union(prefilling_tenants, self.waiting.by_tenant)
        if len(tenants) == 1:
            self.waiting.reset_virtual_times()
            return
        for request in decoding:
            self.waiting.charge(request, 1)

    def _schedule_prefills(self, pending: PendingPlan, after_decodes: AfterDecodes) -> None:
        """Spends the rest of the budget on the prompts of running and of waiting requests, in fair order."""
        admitter = Admitter(pending, self.memory, self.running, self.waiting)
        if after_decodes.out_of_pages or not self.memory.free_rows:
            admitter.close_all_tenants()
        candidates = self.waiting.in_fair_order(after_decodes.prefilling, admitter.closed_tenants)
        if not after_decodes.out_of_pages:
            # Preemptors go first, or others could take the room that was made for them.
            candidates = chain(self._preemptors, candidates)

        for request in candidates:
            budget = pending.budget
            if budget <= 0:
                break
            if request in pending.admitted:
                continue
            if request in self._stopped:
                continue
            if not pending.may_include(request):
                continue
            if request.seat:
                admitter.prefill(request, request.seat)
            else:
                admitter.offer(request)
            self.waiting.charge(request, budget - pending.budget)

        self._conclude_admission(pending, admitter)

    def _conclude_admission(self, pending: PendingPlan, admitter: Admitter) -> None:
        """Makes the changes to the queue that had to wait while it was being walked."""
        for request in admitter.rejected:
            self.end(request, End.NO_ROOM)
            self.rejected.append(request)
        for request in pending.admitted:
            self._dequeue(request)
        if pending.admitted:
            self.running.sort(key=by_arrival)
        # The seats of stopped requests will soon be free, and may be enough.
        if admitter.preemption and not self._stopped:
            self._carry_out(admitter.preemption)

    def _plan_with_quarantine(self) -> PendingPlan | None:
        """Alternates between ordinary steps and steps that one quarantined request has to itself."""
        if self.pending_plans or self.memory.lora.copying:  # With one thing at a time, a crash has one explanation.
            return None
        self._quarantined.rotate()
        ordinary_step_first = self._step % 2 == 0
        turns = [None, *self._quarantined] if ordinary_step_first else [*self._quarantined, None]
        for solo in turns:
            pending = self._plan_step(solo)
            if pending:
                return pending
        return None

    def _running_for(self, pending: PendingPlan) -> list[Request]:
        """Lists the running requests that a plan may include. The list is a copy, which preemption leaves alone."""
        if self._quarantined:
            return [request for request in self.running if pending.may_include(request)]
        return self.running.copy()

    # Its result comes back.

    def apply(self, result: Result) -> list[StepOutput]:
        """Takes in the result of the oldest pending plan, and returns the outputs that it starts."""
        pending = self.pending_plans.popleft()
        assert (result.epoch, result.step) == (pending.plan.epoch, pending.plan.step), "a result came out of order"
        assert len(result.tokens) == len(pending.requests), "a result does not match its plan"
        assert not pending.masked, "a result came before its plan's masks were taken"

        outputs = []
        for index, request in enumerate(pending.requests):
            seat = request.seat
            assert seat is not None
            seat.pending_plans -= 1
            seat.placeholders -= pending.samples[index]
            sampled = result.tokens[index]
            cruise = seat.cruise
            if cruise and cruise.take(sampled[0]):
                if cruise.unsent is None:
                    cruise.unsent = sampled
                    outputs.append(StepOutput(request, sampled))
                else:
                    cruise.unsent += sampled
                continue

            seat.cruise = None
            output = self._advance(request, seat, pending, result, index)
            if output:
                self._follow_up(request, seat, output)
                outputs.append(output)
            if request in self._stopped and not seat.pending_plans:
                self._stopped.remove(request)
                self.memory.free_seat(request)

        solo = pending.solo
        if solo and solo in self._quarantined and not isolation.is_quarantined(solo):
            self._quarantined.remove(solo)
        return outputs

    def _advance(
        self, request: Request, seat: Seat, pending: PendingPlan, result: Result, index: int
    ) -> StepOutput | None:
        """Gives a request its part of a result, in which its chunk has the given index."""
        if request.progress.end:
            return None
        sampled = result.tokens[index][: pending.samples[index]]  # A token that was drawn without its mask is dropped.
        has_only_tokens = index not in result.scores and index not in result.proposals
        if len(sampled) == 1 and has_only_tokens and not seat.awaits_result:
            output = request.advance_by_one(sampled[0])
            if request.may_cruise and not request.crashes.total and request not in self._stopped:
                request.start_cruise(seat, output)
            return output

        chunk = pending.chunks[index]
        if not sampled and not chunk.scored and request.max_tokens:  # Its prompt goes on.
            return None
        output = request.advance(chunk, sampled, result.scores.get(index, ()))
        output.vector = result.vectors.get(index, b"")
        output.proposal = result.proposals.get(index, ())
        return output

    def _follow_up(self, request: Request, seat: Seat, output: StepOutput) -> None:
        """Acts on what a step added to a request."""
        self.memory.prefixes.publish(request, seat)
        if request.crashes.total and output.tokens:
            isolation.record_clean_step(request)
        if output.end:
            self.end(request, output.end)
        elif seat.restart_at and len(request.progress.tokens) > seat.restart_at:
            self._restart(request)

    def end_copy(self, slot: int, failed: bool) -> list[Request]:
        """Takes in the end of an adapter's copy on every rank. Returns the requests that its failure has ended."""
        seated = self.running_with(slot)
        for request in seated:
            assert request.seat is not None
            request.seat.awaits_adapter = False
            if failed:
                self.end(request, End.CANCELLED)
        self.memory.lora.end_copy(slot, failed)
        return seated if failed else []

    def running_with(self, slot: int) -> list[Request]:
        return [request for request in self.running if request.seat and request.seat.slot == slot]

    def pending_requests(self) -> set[Request]:
        """Returns the requests that the executors work for: with a chunk in a pending plan, or a copy under way."""
        requests = {request for request in self.running if request.seat and request.seat.awaits_adapter}
        for pending in self.pending_plans:
            requests.update(pending.requests)
        return requests

    def check(self) -> None:
        """Asserts that the memory adds up."""
        seated = chain(self.running, self._stopped)
        self.memory.check([request.seat for request in seated if request.seat])

    # Requests lose their seats.

    def _preempt_for_pages(self, request: Request, count: int) -> None:
        """Preempts until `count` pages are free for a running request. The request itself may be the last victim."""
        while self.memory.pages.available < count:
            if self._stopped:  # Pages that will soon be free are worth waiting for.
                return
            if request.seat is None:
                return
            victim = shares.page_usage(self.running).newest_of_heaviest_tenant()
            self._preempt(victim or self.running[-1])

    def _carry_out(self, preemption: Preemption) -> None:
        preemptor = preemption.preemptor
        if preemptor.progress.end or preemptor.seat:
            return
        self._preemptors[preemptor] = None
        for victim in preemption.victims:
            self._preempt(victim)

    def _preempt(self, request: Request) -> None:
        """Sends a running request back to the queue. It keeps its tokens, also those of pending plans."""
        self.events["preemptions"] += 1
        self._stop(request)
        self.waiting.add(request)

    def _restart(self, request: Request) -> None:
        """Has a request run again from its start, ahead of those that wait."""
        if not self._is_running(request):  # It will get a new seat anyway.
            return
        self._stop(request)
        self.waiting.add(request)
        self._preemptors[request] = None

    def _stop(self, request: Request) -> None:
        """Takes a request out of the batch. Its seat is freed as soon as no pending plan uses it."""
        assert request.seat is not None
        self.running.remove(request)
        request.seat.cruise = None
        self.memory.features.release(request)
        if request.seat.pending_plans:
            self._stopped.add(request)
        else:
            self.memory.free_seat(request)

    def _dequeue(self, request: Request) -> None:
        self.waiting.discard(request)
        self._preemptors.pop(request, None)

    def _is_running(self, request: Request) -> bool:
        return request.seat is not None and request not in self._stopped
