"""One copy of the model, on one executor or a group of them: its planner, and when to send it another plan."""

from collections.abc import Callable, Sequence

from lorakeet.link.plan import Copied, Masks, Plan, Result
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.residency.interface import Lease
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.engine.throughput import ThroughputLog
from lorakeet.scheduler.inputs.attachments import Attachment
from lorakeet.scheduler.policy import router
from lorakeet.scheduler.policy.pending_plan import PendingPlan
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Request, StepOutput

# A step this long hides the wait for the next plan anyway, and a plan made early would keep newcomers waiting.
SLOW_STEP_SECONDS = 0.15
# The last step may have been slow for a reason of its own, such as a kernel's compilation.
LONGEST_ESTIMATE_SECONDS = 0.05
# By kind of device: a step of up to this many tokens is bound by reading the weights, so its tokens cost little.
CHEAP_TOKENS = {"cpu": 16, "cuda": 128}

AttachmentOf = Callable[[Request], Attachment | None]


class Replica:
    def __init__(
        self,
        executors: Sequence[pb.ExecutorInfo],
        planner: Planner,
        depth: int,
        send: Callable[[Plan | Masks], None],
        dismiss: Callable[[], None],
    ) -> None:
        """`depth` is the most plans that may be pending, apart from one for each further stage of a pipeline."""
        self.executors = executors
        self.planner = planner
        self.dismiss = dismiss
        self.draining = False
        self._depth = depth
        self._send = send
        self._held: dict[int, list[Lease | Attachment]] = {}  # by step: the shared memory that its plan reads
        self._held_for_copies: dict[int, Lease] = {}  # by slot
        self._device_kind, _, _ = executors[0].device.partition(":")
        self._seconds_per_token = 0.0  # in the last step
        self._last_step_seconds = 0.0
        self._throughput = ThroughputLog()

    @property
    def has_spare_rows(self) -> bool:
        """Whether it could run more requests than it has been given."""
        if self.draining or self.planner.waiting:
            return False
        return len(self.planner.running) < self.planner.capacity.rows

    @property
    def is_idle(self) -> bool:
        return not self.planner.pending_plans and router.load_of(self.planner) == 0

    @property
    def draft_budget(self) -> int:
        """How many drafted tokens each request can add to a step at little cost. It may be negative."""
        cheap_tokens = min(CHEAP_TOKENS[self._device_kind], self.planner.capacity.max_batch_tokens)
        tokens_per_request = cheap_tokens // max(1, router.load_of(self.planner))
        return tokens_per_request - 1  # One is the request's own last token.

    @property
    def waits_for_masks(self) -> bool:
        """Whether the step that must finish next lacks its masks. All the tokens that they depend on are known."""
        return len(self.planner.pending_plans) == 1 and self.planner.plan_without_masks is not None

    @property
    def least_step_seconds(self) -> float:
        """A low estimate of the oldest plan's forward pass, for which a wait for masks costs nothing."""
        return min(self._expected_seconds(), self._last_step_seconds, LONGEST_ESTIMATE_SECONDS)

    def send_plans(self, staging: Staging, attachment_of: AttachmentOf) -> list[PendingPlan]:
        """Returns the plans that it sent."""
        sent = []
        while self._wants_a_plan():
            pending = self.planner.plan()
            if pending is None:
                break
            self._hold_shared_memory(pending, staging, attachment_of)
            self._send(pending.plan)
            self.send_masks_if_complete()
            sent.append(pending)
        return sent

    def send_masks_if_complete(self) -> bool:
        """Returns whether it sent any."""
        pending = self.planner.plan_without_masks
        if pending is None or not pending.has_all_masks:
            return False
        self.send_masks()
        return True

    def send_masks(self) -> None:
        """Sends those of the newest plan's masks that are known. The others are late."""
        pending = self.planner.plan_without_masks
        assert pending is not None
        self._send(pending.take_masks())

    def apply(self, result: Result) -> list[StepOutput]:
        tokens = self._weight_of_oldest_plan()
        if tokens:
            self._seconds_per_token = result.busy_seconds / tokens
            self._last_step_seconds = result.busy_seconds
        self._release_step(result.step)
        return self.planner.apply(result)

    def end_copy(self, copied: Copied) -> list[Request]:
        """Returns the requests that a failed copy has ended."""
        self._held_for_copies.pop(copied.slot).release()
        return self.planner.end_copy(copied.slot, failed=bool(copied.failure))

    def log_throughput(self, result: Result) -> None:
        self._throughput.record(result, has_more_work=bool(self.planner.pending_plans))

    def release_shared_memory(self) -> None:
        """Lets go of what the pending plans and the copies read, when they will never be answered."""
        for step in list(self._held):
            self._release_step(step)
        for slot in list(self._held_for_copies):
            self._held_for_copies.pop(slot).release()

    def _hold_shared_memory(self, pending: PendingPlan, staging: Staging, attachment_of: AttachmentOf) -> None:
        """The adapters, embeddings and pixels that a plan names must outlast their reading, even if no request does."""
        held: list[Lease | Attachment] = [*_hold_attachments(pending, attachment_of)]
        for load in pending.loads:
            lease = staging.hold(load.adapter.digest)
            if self.planner.capacity.background_copies:
                self._held_for_copies[load.install.slot] = lease
            else:
                held.append(lease)
        self._held[pending.plan.step] = held

    def _release_step(self, step: int) -> None:
        for held in self._held.pop(step):
            held.release()

    def _wants_a_plan(self) -> bool:
        stages = self.planner.capacity.stages
        pending_plans = len(self.planner.pending_plans)
        if pending_plans < stages:
            return True
        if pending_plans >= stages + self._depth - 1:
            return False
        return self._expected_seconds() < SLOW_STEP_SECONDS

    def _expected_seconds(self) -> float:
        return self._weight_of_oldest_plan() * self._seconds_per_token

    def _weight_of_oldest_plan(self) -> int:
        """Counts its tokens. On a GPU a few take as long as many, and would make a long prompt seem far too slow."""
        tokens = self.planner.pending_plans[0].tokens
        if tokens and self._device_kind == "cuda":
            return max(tokens, CHEAP_TOKENS["cuda"])
        return tokens


def _hold_attachments(pending: PendingPlan, attachment_of: AttachmentOf) -> list[Attachment]:
    readers = list(pending.admitted)
    if pending.plan.encodings:
        readers += pending.requests
    attachments = [attachment_of(request) for request in readers]
    return [attachment.hold() for attachment in attachments if attachment]
