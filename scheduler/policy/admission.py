"""Decides which waiting requests get a seat in one step."""

from functools import partial
from typing import NamedTuple

from lorakeet.scheduler.policy import shares
from lorakeet.scheduler.policy.lora_state import LoadStatus
from lorakeet.scheduler.policy.memory import ReplicaMemory
from lorakeet.scheduler.policy.pending_plan import PendingPlan
from lorakeet.scheduler.policy.prefix_cache import Prefix
from lorakeet.scheduler.policy.queue import RequestQueue
from lorakeet.scheduler.policy.request import Request, Seat
from lorakeet.scheduler.policy.shares import Preemption

MAX_BLOCKED = 8  # Once this many requests have found too few pages, a step tries no more.


class PageDemand(NamedTuple):
    """The KV pages that a request needs for its tokens so far, as far as a window reaches."""

    prefix: Prefix  # what the prefix cache has
    total: int  # cached and new, in all groups
    shortfall: int  # how many more must be free before it can be admitted


class Admitter:
    """Lives for one step, in which it is offered the waiting requests in fair order.

    It never changes the queue, which is being walked. The planner acts on `rejected` and `preemption` afterwards.
    """

    def __init__(
        self, pending: PendingPlan, memory: ReplicaMemory, running: list[Request], waiting: RequestQueue
    ) -> None:
        self.closed_tenants: set[str] = set()  # whose waiting requests get no further try in this step
        self.rejected: list[Request] = []  # whose adapters can never fit the pool
        self.preemption: Preemption | None = None  # for the first request that deserves one
        self._pending = pending
        self._memory = memory
        self._capacity = memory.capacity
        self._running = running
        self._waiting = waiting
        self._blocked: list[Request] = []  # for want of pages

    def close_all_tenants(self) -> None:
        self.closed_tenants.update(self._waiting.by_tenant)

    def offer(self, request: Request) -> None:
        """Admits a waiting request, unless there is a reason not to."""
        if request.tenant in self.closed_tenants:
            return
        if not self._memory.free_rows:
            self.closed_tenants.add(request.tenant)
            return
        if self._needs_a_step_of_its_own(request):
            self._pending.budget = 0  # Shorter prompts must not keep passing it.
            self.closed_tenants.add(request.tenant)
            return
        if request.adapter and not self._memory.lora.can_ever_hold(request.adapter):
            self._reject(request)
            return
        if request.adapter and self._memory.lora.waits_for_a_copy(request.adapter):
            return

        demand = self._page_demand(request)
        if not self._may_pass_blocked_requests(request, demand):
            self._block(request)
            return
        if demand.shortfall > 0:
            victims = shares.victims_for_pages(self._running, request, need=demand.total, shortfall=demand.shortfall)
            self._ask_to_preempt(request, victims)
            self._block(request)
            return

        # A request that waits for its adapter does not hold up its tenant's other requests.
        status = self._load_adapter(request)
        if status is LoadStatus.DEFERRED:
            return
        if status is LoadStatus.NEEDS_ROOM:
            victims = shares.victims_for_adapter(self._running, request, self._memory.lora.tier.draining)
            self._ask_to_preempt(request, victims)
            return

        self._admit(request, demand)

    def prefill(self, request: Request, seat: Seat) -> None:
        """Runs as much of a seated request's prompt as the step can take."""
        if self._needs_a_step_of_its_own(request):
            self._pending.budget = 0
            return
        count = request.runnable_tokens()
        if not self._capacity.bidirectional:
            count = min(count, self._pending.budget)
        self._pending.add_prefill(request, seat, count)

    def _needs_a_step_of_its_own(self, request: Request) -> bool:
        """A bidirectional prompt cannot be cut into chunks, and only a plan's first prompt may exceed the budget."""
        if not self._capacity.bidirectional:
            return False
        return bool(self._pending.requests) and request.prompt_length > self._pending.budget

    def _page_demand(self, request: Request) -> PageDemand:
        pages = self._memory.pages
        prefix = self._memory.prefixes.find(request)
        cached_pages = [page for table in prefix.tables for page in table.pages]
        new_pages = self._memory.tables.count_new(request, prefix)
        revived_pages = pages.count_unused(cached_pages)  # These count as available until they are shared.
        # Each running row may need one more page in each group, and would preempt the newcomer.
        headroom = len(self._running) * self._capacity.groups
        shortfall = new_pages + revived_pages + headroom - pages.available
        return PageDemand(prefix, total=len(cached_pages) + new_pages, shortfall=shortfall)

    def _may_pass_blocked_requests(self, request: Request, demand: PageDemand) -> bool:
        """Only a tenant whose share stays no larger than theirs may pass requests that wait for pages."""
        if not self._blocked:
            return True
        usage = shares.page_usage(self._running)
        share_if_admitted = usage.share(request, change=demand.total)
        return all(share_if_admitted <= usage.share(blocked) for blocked in self._blocked)

    def _load_adapter(self, request: Request) -> LoadStatus:
        if request.adapter is None:
            return LoadStatus.RESIDENT
        drain_first = partial(shares.adapters_of_heaviest_tenant, self._running)
        return self._memory.lora.load(request.adapter, drain_first)

    def _admit(self, request: Request, demand: PageDemand) -> None:
        seat = self._memory.take_seat(request, demand.prefix, self._pending.plan)
        self._running.append(request)
        self._pending.add_admission(request, seat)
        if request.progress.cached_tokens is None:
            request.progress.cached_tokens = seat.computed

        request.guidance.draft = ()  # Its first chunk has pages only for its known tokens.
        if seat.slot in self._memory.lora.copying:
            seat.awaits_adapter = True
        else:
            self.prefill(request, seat)

    def _reject(self, request: Request) -> None:
        # A preemptor is offered twice: ahead of the queue, and in its place there.
        if request not in self.rejected:
            self.rejected.append(request)

    def _block(self, request: Request) -> None:
        """Makes a request wait for pages, with its tenant's later requests behind it."""
        self._blocked.append(request)
        self.closed_tenants.add(request.tenant)
        if len(self._blocked) >= MAX_BLOCKED:
            self.close_all_tenants()

    def _ask_to_preempt(self, request: Request, victims: list[Request]) -> None:
        if victims and self.preemption is None:
            self.preemption = Preemption(preemptor=request, victims=victims)
