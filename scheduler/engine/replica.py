"""One copy of the model, on one executor or a group of them: its planner, and the plans that it has in flight."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lorakeet.link.plan import Plan, Result
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.residency.staging import Lease, Staging
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.inputs.attachments import Attachment
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Progress, Request

log = logging.getLogger(__name__)

REPORT_SECONDS = 30
# A step this long hides the wait for the next plan anyway, and a plan made early would keep newcomers waiting.
SLOW_STEP_SECONDS = 0.15
CHEAP_TOKENS = {"cpu": 16, "cuda": 128}  # A step of up to this many is bound by reading the weights.


@dataclass
class Tally:
    """A stretch of continuous work, for the log."""

    steps: int = 0
    tokens: int = 0
    busy: float = 0
    idle: float = 0
    started: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Replica:
    executors: Sequence[pb.ExecutorInfo]
    planner: Planner
    depth: int
    send: Callable[[Plan], None]
    dismiss: Callable[[], None]
    draining: bool = False
    _reading: dict[int, list[Lease | Attachment]] = field(default_factory=dict)  # shared memory, by step
    _token_seconds: float = 0
    _tally: Tally | None = None

    @property
    def draft_room(self) -> int:
        """For each running request."""
        cheap = min(CHEAP_TOKENS[self.executors[0].device.partition(":")[0]], self.planner.capacity.max_batch_tokens)
        return cheap // max(1, len(self.planner.running) + len(self.planner.waiting)) - 1

    def pump(self, staging: Staging, streams: Mapping[Request, Stream]) -> None:
        while self._wants_a_plan() and (flight := self.planner.plan()):
            # Shared memory must outlast the plan that reads it, even if its request does not.
            readers = flight.admitted + ([request for _, request in flight.work] if flight.plan.encodings else [])
            attachments = filter(None, (streams[request].attachment for request in readers))
            leases = (staging.hold(adapter.digest) for adapter in flight.installed)
            self._reading[flight.plan.step] = [*leases, *map(Attachment.hold, attachments)]
            self.send(flight.plan)

    def apply(self, result: Result) -> list[Progress]:
        if tokens := self._first_plans_tokens():
            self._token_seconds = result.busy_seconds / tokens
        for held in self._reading.pop(result.step):
            held.release()
        return self.planner.apply(result)

    def let_go(self) -> None:
        while self._reading:
            for held in self._reading.popitem()[1]:
                held.release()

    def report(self, result: Result) -> None:
        tally = self._tally or Tally(started=time.monotonic() - result.busy_seconds, idle=-result.idle_seconds)
        tally.steps += 1
        tally.tokens += sum(map(len, result.tokens))
        tally.busy += result.busy_seconds
        tally.idle += result.idle_seconds
        elapsed = time.monotonic() - tally.started
        self._tally = tally if self.planner.flights and elapsed < REPORT_SECONDS else None
        if self._tally is None and elapsed >= 1:
            waited = f" The executor waited for {tally.idle / (tally.idle + tally.busy):.2%} of that time."
            # A GPU works on while its executor waits, so there the share says nothing.
            waited *= self.executors[0].device == "cpu"
            log.info("%d steps gave %d tokens in %.1f s.%s", tally.steps, tally.tokens, elapsed, waited)

    def _wants_a_plan(self) -> bool:
        stages, flying = self.planner.capacity.stages, len(self.planner.flights)
        if flying < stages:
            return True
        return flying < stages + self.depth - 1 and self._first_plans_tokens() * self._token_seconds < SLOW_STEP_SECONDS

    def _first_plans_tokens(self) -> int:
        return sum(chunk.count for chunk in self.planner.flights[0].plan.chunks)
