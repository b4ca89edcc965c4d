"""Drives a planner against the fake executor, as the engine would, and records what each request gets."""

from collections import Counter, defaultdict, deque
from dataclasses import replace

from lorakeet.link.plan import Capacity
from lorakeet.scheduler.policy import isolation
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import End
from tests.scheduler.policy.fake_executor import ADAPTER_PAGE_BYTES, PAGE, FakeExecutor, mask_after, output_alone


def capacity(**changes):
    usual = Capacity(
        rows=8,
        max_context=64,
        max_batch_tokens=64,
        kv_pages=100,
        kv_page_tokens=PAGE,
        adapter_slots=8,
        adapter_pages=2,
        adapter_page_bytes=ADAPTER_PAGE_BYTES,
    )
    return replace(usual, **changes)


def may_draft(request):
    return request.arrival % 2 and not request.guidance.is_masked and not request.may_cruise


class Simulation:
    def __init__(self, capacity, depth=2, rng=None):
        """With an `rng`, some requests have drafts, masks and outputs come late, and copies end or fail at random."""
        self.capacity = capacity
        self.depth = depth
        self.rng = rng
        self.ends = Counter()  # by request: how often it has ended
        self.output = {}  # by request
        self.scored = {}  # by request: the prompt positions whose scores came back
        self.unsent = defaultdict(list)  # by request: outputs that a cruise may still add to
        self._start_executor()

    def add(self, request):
        self.planner.add(request)
        self.output[request] = []
        self.scored[request] = []
        return request

    def unfinished(self):
        return [request for request in self.output if request.progress.end is None]

    def cancel(self, request):
        self.planner.end(request, End.CANCELLED)
        self.ends[request] += 1
        self._send(request)

    def step(self):
        """Makes as many plans as may be pending, and applies the oldest one's result."""
        while self.rng and self.executor.copies and self.rng.random() < 0.4:
            self.end_copy(fails=self.rng.random() < 0.05)
        self._compute_masks()
        self._send_masks()
        while len(self.results) < self.depth + self.capacity.stages - 1:
            pending = self.planner.plan()
            if pending is None:
                break
            if pending.masked:
                self._send_masks()
            else:
                self.run(pending)
        self.ends.update(self.planner.rejected)
        self.planner.rejected.clear()
        if self.results:
            self.apply()
        self.planner.check()

    def run(self, pending, masks=None):
        if any(isolation.is_quarantined(request) for request in pending.requests):
            assert len(pending.requests) == 1
        self.results.append(self.executor.run(pending.plan, masks))

    def apply(self):
        for output in self.planner.apply(self.results.popleft()):
            request = output.request
            assert not self.ends[request]
            self.unsent[request].append(output)
            if output.end:
                self.ends[request] += 1
            elif self.rng and request.generated and may_draft(request):
                self._draft(request)
        for request in list(self.unsent):
            if request.progress.end or not self.rng or self.rng.random() < 0.3:
                self._send(request)
        self.planner.check()

    def end_copy(self, fails=False):
        slot = self.executor.end_copy(fails)
        self.ends.update(self.planner.end_copy(slot, fails))
        self.planner.check()

    def crash(self):
        """Loses the executor with its pending plans, and replays the requests on a new one."""
        for request in isolation.record_crash(self.planner.pending_requests()):
            if request.progress.end is None:
                self.cancel(request)
        self._start_executor()
        for request in self.unfinished():
            request.seat = None
            self.planner.add(request)

    def finish(self):
        for _ in range(20_000):
            if not (self.planner.pending_plans or self.planner.running or self.planner.waiting):
                return
            self.step()
            if self.executor.copies and not self.rng:
                self.end_copy()
        raise AssertionError("the planner is stuck")

    def _send(self, request):
        request.seal_output()
        for output in self.unsent.pop(request, ()):
            assert not any(token in request.watched_ids for token in output.tokens[1:])
            self.output[request] += output.tokens
            self.scored[request] += [score.logprob for score in output.prompt_scores]

    def _start_executor(self):
        self.planner = Planner(self.capacity)
        self.executor = FakeExecutor(self.capacity)
        self.results = deque()

    def _compute_masks(self):
        for request in self.unfinished():
            is_late = self.rng and self.rng.random() < 0.3
            if request.guidance.is_masked and not is_late:
                request.guidance.mask = mask_after(request.progress.tokens)

    def _send_masks(self):
        """Completes the newest plan if its masks are all there, or if nothing else could happen."""
        pending = self.planner.plan_without_masks
        if pending and (pending.has_all_masks or not self.results):
            self.run(pending, pending.take_masks())

    def _draft(self, request):
        """Gives a request a draft that is right for a while."""
        future = output_alone(request)[request.generated : request.max_tokens - 1]
        length = self.rng.randrange(PAGE)
        draft = [token if self.rng.random() < 0.7 else 1 for token in future[:length]]
        request.guidance.synchronous = bool(draft)
        is_sampling = request.seat and request.seat.placeholders
        request.guidance.draft = () if is_sampling else draft
