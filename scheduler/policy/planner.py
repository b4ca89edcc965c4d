"""Continuous batching for one executor: `plan` decides a step, and `apply` takes in its result."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from lorakeet.plan import Admission, Capacity, Chunk, Plan, Result, Score
from lorakeet.scheduler.policy.features import FeatureCache
from lorakeet.scheduler.policy.lora_state import LoraState
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.prefix_cache import PrefixCache
from lorakeet.scheduler.policy.queue import RequestQueue, by_arrival
from lorakeet.scheduler.policy.request import Adapter, End, Progress, Request


@dataclass
class Flight:
    """A plan that has not been answered."""

    plan: Plan
    budget: int  # of tokens, while it is being made
    work: list[tuple[Chunk, Request]] = field(default_factory=list)
    admitted: list[Request] = field(default_factory=list)
    installed: list[Adapter] = field(default_factory=list)


class Planner:
    def __init__(self, capacity: Capacity, epoch: int = 0) -> None:
        self.capacity = capacity
        self.pages = Pages(capacity.kv_pages)
        self.lora = LoraState(capacity)
        self.features = FeatureCache(capacity)
        self.waiting = RequestQueue()
        self.running: list[Request] = []  # oldest first
        self.flights: deque[Flight] = deque()
        self.turned_away: list[Request] = []  # ended by `plan`, for the caller to collect
        self.preemptions = 0
        self._prefixes = PrefixCache(self.pages, capacity.kv_page_tokens)
        self._leaving: set[Request] = set()  # ended or preempted, but a plan in flight still uses their memory
        self._free_rows = list(reversed(range(capacity.rows)))
        self._epoch, self._step, self._arrivals = epoch, 0, count()

    def add(self, request: Request) -> None:
        """Its prompt and `max_tokens` must fit the context."""
        request.arrival = next(self._arrivals)
        self.waiting.add(request)

    def end(self, request: Request, end: End) -> None:
        if request.end is None:
            request.end = end
            self.waiting.discard(request)
            if request.row is not None and request not in self._leaving:
                self._stop_running(request)

    def plan(self) -> Flight | None:
        flight = Flight(Plan(self._epoch, self._step), self.capacity.max_batch_tokens)
        self.lora.begin_plan()
        self.features.begin_plan()
        if self._continue_running(flight):
            self._admit_waiting(flight)
        self.features.end_plan()
        for _, request in flight.work if self.capacity.recurrent else ():
            self._publish(request)
        for adapter, install in self.lora.take_installs():
            flight.installed.append(adapter)
            flight.plan.installs.append(install)
        if not (flight.work or flight.installed or flight.admitted):
            return None
        flight.work.sort(key=lambda item: item[0])
        flight.plan.chunks = [chunk for chunk, _ in flight.work]
        self.flights.append(flight)
        self._step += 1
        return flight

    def apply(self, result: Result) -> list[Progress]:
        flight = self.flights.popleft()
        assert (result.epoch, result.step) == (flight.plan.epoch, flight.plan.step), "a result came out of order"
        progress = []
        for index, ((chunk, request), tokens) in enumerate(zip(flight.work, result.tokens, strict=True)):
            request.plans -= 1
            request.unsampled -= chunk.samples
            if request.end is None and (tokens or chunk.scored or not request.max_tokens):
                progress.append(self._advance(request, chunk, tokens, result.scores.get(index, [])))
                progress[-1].vector = result.vectors.get(index, b"")
            if not request.plans and request in self._leaving:
                self._leaving.remove(request)
                self._free(request)
        return progress

    def check(self) -> None:
        self.pages.check()
        self.lora.check()
        self.features.check()
        holders = [*self.running, *self._leaving]
        assert len(holders) + len(self._free_rows) == self.capacity.rows, "rows do not add up"
        assert len({page for request in holders for page in request.pages}) == self.pages.total - self.pages.available

    def _continue_running(self, flight: Flight) -> bool:
        """Returns whether there were pages for all of them."""
        for request in list(self.running):
            if not flight.budget:
                break
            if (
                request.row is None
                or request in self._leaving
                or not (tokens := min(request.runnable(), flight.budget))
            ):
                continue
            needed = self._pages_for(request.computed + tokens) - len(request.pages)
            # Pages that are on their way back are worth waiting for.
            while needed > self.pages.available and not self._leaving and request.row is not None:
                self._preempt(self.running[-1])
            if needed > self.pages.available or request.row is None or request in self._leaving:
                return False
            if needed > 0:
                self._give_pages(flight, request, [self.pages.allocate() for _ in range(needed)])
            self._schedule(flight, request, tokens)
        return True

    def _admit_waiting(self, flight: Flight) -> None:
        for request in self.waiting:
            if flight.budget <= 0 or not self._free_rows or request.plans:
                break
            if self.capacity.bidirectional and flight.work and request.prompt_length > flight.budget:
                break
            if request.adapter and not self.lora.can_ever_hold(request.adapter):
                self.turned_away.append(request)
                continue
            shared = self._prefixes.find(request)
            fresh = self._pages_for(len(request.tokens)) - len(shared)
            # Headroom for the running rows to grow keeps a newcomer from being preempted at once.
            needed = fresh + sum(not self.pages.users(page) for page in shared) + len(self.running)
            if needed > self.pages.available:
                break
            if request.adapter is None or self.lora.make_resident(request.adapter):
                self._admit(flight, request, shared, fresh)
        for request in self.turned_away:
            self.end(request, End.NO_ROOM)
        for request in flight.admitted:
            self.waiting.discard(request)
        if flight.admitted:
            self.running.sort(key=by_arrival)

    def _admit(self, flight: Flight, request: Request, shared: list[int], fresh: int) -> None:
        request.row = row = self._free_rows.pop()
        self.running.append(request)
        if request.adapter:
            self.lora.bind(row, request.adapter, request.adapter_from)
        self.pages.share(shared)
        self._give_pages(flight, request, shared + [self.pages.allocate() for _ in range(fresh)])
        request.published, request.computed = len(shared), len(shared) * self.capacity.kv_page_tokens
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        details = request.prompt_length, request.sampling, request.embeddings, request.pooling
        flight.plan.admissions.append(Admission(row, list(request.tokens), *details))
        flight.admitted.append(request)
        tokens = request.runnable()
        self._schedule(flight, request, tokens if self.capacity.bidirectional else min(tokens, flight.budget))

    def _schedule(self, flight: Flight, request: Request, tokens: int) -> None:
        assert request.row is not None
        slot = self.lora.slot(request.row, request.computed)
        if request.tiles and not (tokens := self.features.cover(request, tokens, slot, flight.plan)):
            return
        start, end = request.computed, request.computed + tokens
        samples = int(request.max_tokens > 0 and end == len(request.tokens) + request.unsampled)
        scored = max(0, min(end, request.prompt_length - 1) - start) if request.unscored else 0
        chunk = Chunk(slot, request.row, start, tokens, scored, samples)
        flight.work.append((chunk, request))
        flight.budget -= tokens
        request.computed = end
        request.unsampled += samples
        request.plans += 1
        if not self.capacity.recurrent:
            self._publish(request)

    def _publish(self, request: Request) -> None:
        if not self.capacity.bidirectional:
            self._prefixes.publish(request)

    def _advance(self, request: Request, chunk: Chunk, tokens: list[int], scores: list[Score]) -> Progress:
        # After a preemption, the start of the prompt may be scored for a second time.
        progress = Progress(
            request, prompt_scores=scores[request.scored - chunk.start : chunk.scored] if chunk.scored else ()
        )
        request.scored += len(progress.prompt_scores)
        if not request.max_tokens and chunk.start + chunk.count == request.prompt_length:
            progress.end = End.LENGTH
        length = len(request.tokens)
        for token in tokens:
            if token < 0:
                progress.end = End.NOT_A_NUMBER
                break
            request.tokens.append(token)
            stops = token in request.sampling.stop_token_ids
            if stops or request.generated == request.max_tokens:
                progress.end = End.STOP if stops else End.LENGTH
                break
        progress.tokens = request.tokens[length:]
        progress.scores = scores[chunk.scored : chunk.scored + len(progress.tokens)]
        self._publish(request)
        if progress.end:
            self.end(request, progress.end)
        return progress

    def _give_pages(self, flight: Flight, request: Request, pages: list[int]) -> None:
        assert request.row is not None
        flight.plan.page_writes += [(request.row, index, page) for index, page in enumerate(pages, len(request.pages))]
        request.pages += pages

    def _preempt(self, request: Request) -> None:
        """It keeps its tokens, also those still in flight, and comes back through admission."""
        self.preemptions += 1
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
        request.row, request.pages, request.computed = None, [], 0

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.capacity.kv_page_tokens)
