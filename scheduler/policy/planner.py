"""Continuous batching for one replica: `plan` decides a step, and `apply` takes in its result."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import itemgetter

from lorakeet.link.plan import Admission, Capacity, Chunk, Plan, Result
from lorakeet.scheduler.policy import isolation, shares
from lorakeet.scheduler.policy.features import FeatureCache
from lorakeet.scheduler.policy.lora_state import LoraState
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.prefix_cache import PrefixCache
from lorakeet.scheduler.policy.queue import RequestQueue, by_arrival
from lorakeet.scheduler.policy.request import Adapter, End, Progress, Request

MAX_BLOCKED = 8  # requests that a plan tries, once one has found too few pages


@dataclass
class PendingPlan:
    """A plan that has not been answered."""

    plan: Plan
    budget: int  # of tokens, that the plan has left
    alone: Request | None = None  # a suspect, whose step this is
    work: list[tuple[Chunk, Request]] = field(default_factory=list)
    admitted: list[Request] = field(default_factory=list)
    installed: list[Adapter] = field(default_factory=list)
    blocked: list[Request] = field(default_factory=list)  # for want of pages


class Planner:
    def __init__(self, capacity: Capacity, epoch: int = 0, events: Counter[str] | None = None) -> None:
        self.capacity = capacity
        self.events = Counter[str]() if events is None else events
        self.pages = Pages(capacity.kv_pages)
        self.prefixes = PrefixCache(self.pages, capacity.kv_page_tokens)
        self.lora = LoraState(capacity, self.events)
        self.features = FeatureCache(capacity, self.events)
        self.waiting = RequestQueue()
        self.running: list[Request] = []  # oldest first
        self.flights: deque[PendingPlan] = deque()
        self.turned_away: list[Request] = []  # ended by `plan`, for the caller to collect
        self._leaving: set[Request] = set()  # ended or preempted, but a plan in flight still uses their memory
        self._claims: dict[Request, None] = {}  # waiting requests for which others were preempted
        self._suspects: deque[Request] = deque()
        self._free_rows = list(reversed(range(capacity.rows)))
        self._epoch, self._step = epoch, 0

    def add(self, request: Request) -> None:
        """Its prompt and `max_tokens` must fit the context."""
        self.waiting.add(request)
        if isolation.is_suspect(request):
            self._suspects.append(request)

    def withdraw(self, request: Request) -> None:
        """Gives up its row or its place. It keeps its tokens, also those in flight, and may be added again."""
        self.waiting.discard(request)
        self._claims.pop(request, None)
        if request in self._suspects:
            self._suspects.remove(request)
        if request.row is not None and request not in self._leaving:
            self._stop_running(request)

    def end(self, request: Request, end: End) -> None:
        if request.end is None:
            request.end = end
            self.withdraw(request)

    def plan(self) -> PendingPlan | None:
        if not self._suspects:
            return self._plan(None)
        if self.flights:
            return None
        # Suspects take turns with everyone else, one plan at a time, so that a crash has one explanation.
        self._suspects.rotate()
        turns = [*self._suspects, None] if self._step % 2 else [None, *self._suspects]
        return next(filter(None, map(self._plan, turns)), None)

    def apply(self, result: Result) -> list[Progress]:
        flight = self.flights.popleft()
        assert (result.epoch, result.step) == (flight.plan.epoch, flight.plan.step), "a result came out of order"
        updates = []
        for index, ((chunk, request), tokens) in enumerate(zip(flight.work, result.tokens, strict=True)):
            request.plans -= 1
            request.unsampled -= chunk.samples
            if request.end is None and (tokens or chunk.scored or not request.max_tokens):
                updates.append(progress := request.advance(chunk, tokens, result.scores.get(index, ())))
                progress.vector, progress.proposal = result.vectors.get(index, b""), result.proposals.get(index, ())
                self._publish(request)
                if request.crashes and tokens:
                    isolation.credit(request)
                if progress.end:
                    self.end(request, progress.end)
            if not request.plans and request in self._leaving:
                self._leaving.remove(request)
                self._free(request)
        if flight.alone and flight.alone in self._suspects and not isolation.is_suspect(flight.alone):
            self._suspects.remove(flight.alone)
        return updates

    def check(self) -> None:
        self.pages.check()
        self.lora.check()
        self.features.check()
        holders = [*self.running, *self._leaving]
        assert len(holders) + len(self._free_rows) == self.capacity.rows, "rows do not add up"
        assert len({page for request in holders for page in request.pages}) == self.pages.total - self.pages.available

    def _plan(self, alone: Request | None) -> PendingPlan | None:
        flight = PendingPlan(Plan(self._epoch, self._step), self.capacity.max_batch_tokens, alone)
        self.lora.begin_plan()
        self.features.begin_plan()
        if self.waiting and not (self._free_rows or self._leaving):
            for claimant, victim in shares.trade_rows(self.running, self.waiting.lanes):
                self._give_way([victim], claimant)
        behind, has_pages = self._continue_running(flight)
        if behind or self.waiting:
            self._share_out(flight, behind, admits=has_pages)
        else:
            self.waiting.forget_debts()
        self.features.end_plan()
        if self.capacity.recurrent:
            for _, request in flight.work:
                self._publish(request)
        for adapter, install in self.lora.take_installs():
            flight.installed.append(adapter)
            flight.plan.installs.append(install)
        if not (flight.work or flight.installed or flight.admitted):
            return None
        flight.work.sort(key=itemgetter(0))
        flight.plan.chunks = [chunk for chunk, _ in flight.work]
        self.flights.append(flight)
        self._step += 1
        return flight

    def _continue_running(self, flight: PendingPlan) -> tuple[dict[str, list[Request]], bool]:
        """Gives each row that has caught up its next token. Returns the others by tenant, and if pages sufficed."""
        behind: defaultdict[str, list[Request]] = defaultdict(list)
        page_tokens, running = self.capacity.kv_page_tokens, self.running
        turn = -(-len(running) // self.capacity.stages)  # A pipeline's rows are spread over its plans in flight.
        for request in [r for r in running if self._may_run(r, flight)] if self._suspects else running[:]:
            if (tokens := request.runnable()) > 1:
                behind[request.tenant].append(request)
            elif tokens and flight.budget and len(flight.work) < turn and self._is_running(request):
                tokens += min(len(request.draft), max(0, flight.budget - len(running))) if request.draft else 0
                outgrows = request.computed + tokens > page_tokens * len(request.pages)
                if outgrows and not self._add_page(flight, request):
                    return behind, False
                self._schedule(flight, request, tokens)
        return behind, True

    def _add_page(self, flight: PendingPlan, request: Request) -> bool:
        # Pages that are on their way back are worth waiting for.
        while not self.pages.available and not self._leaving and request.row is not None:
            self._preempt(shares.TenantUsage(self.running, _page_count).heaviest() or self.running[-1])
        if grows := self.pages.available > 0 and self._is_running(request):
            self._give_pages(flight, request, [self.pages.allocate()])
        return grows

    def _share_out(self, flight: PendingPlan, behind: dict[str, list[Request]], admits: bool) -> None:
        """Spends the rest of the budget on prompts, of running and of waiting requests, tenant by tenant."""
        if len({*behind, *self.waiting.lanes, *(request.tenant for _, request in flight.work)}) == 1:
            self.waiting.forget_debts()
        else:
            for _, request in flight.work:
                self.waiting.charge(request, 1)
        closed = set() if admits and self._free_rows else set(self.waiting.lanes)
        preempt: list[tuple[list[Request], Request]] = []  # afterwards, since it changes the queue
        for request in chain(list(self._claims) if admits else (), self.waiting.in_turn(behind, closed)):
            if (budget := flight.budget) <= 0:
                break
            if request in flight.admitted or request in self._leaving or not self._may_run(request, flight):
                continue
            if request.row is not None:
                self._schedule(flight, request, min(request.runnable(), budget))
            elif not self._free_rows or request.tenant in closed or not self._try_to_admit(flight, request, preempt):
                closed.update(self.waiting.lanes if len(flight.blocked) >= MAX_BLOCKED else [request.tenant])
            self.waiting.charge(request, budget - flight.budget)
        for request in self.turned_away:
            self.end(request, End.NO_ROOM)
        for request in flight.admitted:
            self.waiting.discard(request)
            self._claims.pop(request, None)
        if flight.admitted:
            self.running.sort(key=by_arrival)
        if preempt and not self._leaving:
            self._give_way(*preempt[0])

    def _try_to_admit(
        self, flight: PendingPlan, request: Request, preempt: list[tuple[list[Request], Request]]
    ) -> bool:
        """Returns whether its tenant's later requests may be tried."""
        if self.capacity.bidirectional and flight.work and request.prompt_length > flight.budget:
            flight.budget = 0
            return False
        if request.adapter and not self.lora.can_ever_hold(request.adapter):
            if request not in self.turned_away:
                self.turned_away.append(request)
            return True
        shared = self.prefixes.find(request)
        fresh = -(-len(request.tokens) // self.capacity.kv_page_tokens) - len(shared)
        # Headroom for the running rows to grow keeps a newcomer from being preempted at once.
        short = fresh + sum(not self.pages.users(page) for page in shared) + len(self.running) - self.pages.available
        if short > 0 or flight.blocked:
            pages, need = shares.TenantUsage(self.running, _page_count), fresh + len(shared)
            # Only a tenant with a smaller share may pass one that waits for pages.
            passes = all(pages.share(request, need) <= pages.share(other) for other in flight.blocked)
            if passes and (victims := shares.yield_pages(pages, request, need, short)):
                preempt.append((victims, request))
            if short > 0 or not passes:
                flight.blocked.append(request)
                return False
        was_blocked = self.lora.is_blocked
        if request.adapter is None or self.lora.make_resident(
            request.adapter, partial(shares.hoarded_adapters, self.running)
        ):
            self._admit(flight, request, shared, fresh)
        elif not was_blocked and (victims := shares.yield_adapters(self.running, request, self.lora.tier.draining)):
            preempt.append((victims, request))
        return True

    def _admit(self, flight: PendingPlan, request: Request, shared: list[int], fresh: int) -> None:
        request.row = row = self._free_rows.pop()
        self.running.append(request)
        request.slot = self.lora.bind(row, request.adapter) if request.adapter else 0
        self.pages.share(shared)
        self._give_pages(flight, request, shared + [self.pages.allocate() for _ in range(fresh)])
        request.published, request.computed = len(shared), len(shared) * self.capacity.kv_page_tokens
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        details = request.prompt_length, request.sampling, request.embeddings, request.pooling
        flight.plan.admissions.append(Admission(row, list(request.tokens), *details))
        flight.admitted.append(request)
        tokens, request.draft = request.runnable(), ()
        self._schedule(flight, request, tokens if self.capacity.bidirectional else min(tokens, flight.budget))

    def _schedule(self, flight: PendingPlan, request: Request, tokens: int) -> None:
        row, start, known = request.row, request.computed, len(request.tokens)
        assert row is not None
        slot = request.slot if start >= request.adapter_from else 0
        scored = 0
        if start < request.prompt_length:
            if request.tiles and not (tokens := self.features.cover(request, tokens, slot, flight.plan)):
                return
            scored = max(0, min(start + tokens, request.prompt_length - 1) - start) if request.unscored else 0
        samples = max(0, start + tokens + 1 - known - request.unsampled) if request.max_tokens else 0
        if samples and (request.lockstep or self.capacity.stages > 1):
            # A pipeline's first stage has not seen the last token, and no executor has seen the draft.
            written = enumerate([request.tokens[-1], *request.draft[: samples - 1]], known - 1)
            flight.plan.token_writes += [(row, position, token) for position, token in written]
            if request.mask:
                flight.plan.masks[row] = request.mask
            if request.proposal_length:
                flight.plan.proposals[row] = request.proposal_length
            request.settles = True
        flight.work.append((Chunk(slot, row, start, tokens, scored, samples), request))
        flight.budget -= tokens
        request.computed += tokens
        request.unsampled += samples
        request.plans += 1
        if start < known and not self.capacity.recurrent:
            self._publish(request)

    def _publish(self, request: Request) -> None:
        if not self.capacity.bidirectional:
            self.prefixes.publish(request)

    def _may_run(self, request: Request, flight: PendingPlan) -> bool:
        return request is flight.alone if flight.alone else not isolation.is_suspect(request)

    def _is_running(self, request: Request) -> bool:
        return request.row is not None and request not in self._leaving

    def _give_pages(self, flight: PendingPlan, request: Request, pages: list[int]) -> None:
        assert request.row is not None
        flight.plan.page_writes += [(request.row, index, page) for index, page in enumerate(pages, len(request.pages))]
        request.pages += pages

    def _give_way(self, victims: list[Request], claimant: Request) -> None:
        if claimant.end is None and claimant.row is None:
            self._claims[claimant] = None
            for victim in victims:
                self._preempt(victim)

    def _preempt(self, request: Request) -> None:
        """It keeps its tokens, also those still in flight, and comes back through admission."""
        self.events["preemptions"] += 1
        self._stop_running(request)
        self.waiting.add(request)

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        self.features.release(request)
        if request.plans:
            self._leaving.add(request)
        else:
            self._free(request)

    def _free(self, request: Request) -> None:
        assert request.row is not None
        self.pages.release(request.pages)
        self.lora.unbind(request.row)
        self._free_rows.append(request.row)
        request.unplace()


def _page_count(request: Request) -> int:
    return len(request.pages)
