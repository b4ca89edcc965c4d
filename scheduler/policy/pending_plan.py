"""Writes one plan, and remembers whose chunks it holds until the executor has answered it."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from lorakeet.link.chunks import Chunk, PackedChunks
from lorakeet.link.plan import Admission, Masks, Plan
from lorakeet.scheduler.policy import isolation
from lorakeet.scheduler.policy.lora_state import Load
from lorakeet.scheduler.policy.memory import ReplicaMemory
from lorakeet.scheduler.policy.request import BASE_SLOT, Request, Seat


class MaskedDraw(NamedTuple):
    request: Request
    row: int
    position: int  # of the token to be drawn

    @property
    def mask(self) -> bytes:
        """It is empty until it is known."""
        follows_last_token = self.position == len(self.request.progress.tokens)
        return self.request.guidance.mask if follows_last_token else b""


class PendingPlan:
    """A plan from its first entry until its result. The planner decides, and this class records each decision."""

    def __init__(self, plan: Plan, memory: ReplicaMemory, solo: Request | None) -> None:
        self.plan = plan
        self.solo = solo  # a quarantined request that has this step to itself
        self.budget = memory.capacity.max_batch_tokens  # tokens that the plan can still take
        self.requests: list[Request] = []  # one for each chunk
        self.masked: list[MaskedDraw] = []  # until their masks have been sent
        self.admitted: list[Request] = []
        self.loads: list[Load] = []
        # Set by `finish`, which also puts the requests in the order of the result.
        self.chunks: Sequence[Chunk] = ()  # with the late draws
        self.samples: list[int] = []  # by chunk: the tokens that its request will take from the result
        self._chunk_fields: list[tuple[int, ...]] = []
        self._late_draws: set[Request] = set()
        self._memory = memory
        self._capacity = memory.capacity

    @property
    def tokens(self) -> int:
        """Counts those that its chunks run."""
        return self._capacity.max_batch_tokens - self.budget - len(self._late_draws)

    @property
    def is_empty(self) -> bool:
        return not (self.requests or self.admitted or self.loads)

    @property
    def has_all_masks(self) -> bool:
        """A request that has ended needs none."""
        return all(draw.mask or draw.request.progress.end for draw in self.masked)

    def may_include(self, request: Request) -> bool:
        if self.solo:
            return request is self.solo
        return not isolation.is_quarantined(request)

    def add_admission(self, request: Request, seat: Seat) -> None:
        admission = Admission(
            row=seat.row,
            tokens=list(request.progress.tokens),
            prompt_length=request.prompt_length,
            sampling=request.sampling,
            embeddings=request.embeddings,
            pooling=request.pooling,
            state=seat.state,
        )
        self.plan.admissions.append(admission)
        self.admitted.append(request)

    def add_prefill(self, request: Request, seat: Seat, count: int) -> None:
        """Schedules up to `count` of a request's known tokens: those that have pages, and none past a due snapshot."""
        count = min(count, seat.room - seat.computed)
        if self._capacity.states:
            count = self._memory.snapshots.cut(request, seat, count)
        self.add_chunk(request, seat, count)

    def add_chunk(self, request: Request, seat: Seat, count: int) -> None:
        """Schedules a request's next `count` tokens, or fewer if the features of an image are not ready."""
        start = seat.computed
        slot = seat.slot if start >= request.adapter_from else BASE_SLOT
        scored = 0
        if start < request.prompt_length:
            if request.tiles:
                count = self._memory.features.place(request, seat, count=count, slot=slot, plan=self.plan)
                if not count:
                    return
            scored = _count_scored(request, start=start, end=start + count)

        # The last position of the sequence samples a token, and so does each drafted position after it.
        known_length = len(request.progress.tokens)
        last_position = known_length + seat.placeholders - 1
        samples = 0
        if request.max_tokens and start + count > last_position:
            samples = start + count - last_position
            if request.guidance.synchronous or self._capacity.stages > 1:
                self._sample_synchronously(request, seat, samples)

        self.schedule(request, seat, slot, count, scored, samples)
        if samples and request.guidance.is_masked:
            self.masked.append(MaskedDraw(request, seat.row, start + count))
        if start < known_length and not self._capacity.recurrent:
            self._memory.prefixes.publish(request, seat)

    def schedule(self, request: Request, seat: Seat, slot: int, count: int, scored: int, samples: int) -> None:
        """Records a chunk that needs no further decision."""
        # Writes go only with a chunk, so the plan is sure to be sent, and no other request gets the row in it.
        if seat.page_writes:
            self.plan.page_writes += seat.page_writes
            seat.page_writes.clear()
        self.requests.append(request)
        self._chunk_fields.append((slot, seat.row, seat.computed, count, scored, samples))
        self.budget -= count
        seat.computed += count
        seat.placeholders += samples
        seat.pending_plans += 1

    def add_late_draw(self, request: Request, seat: Seat) -> None:
        """Schedules the draw that a request missed, as a chunk of no tokens."""
        self.add_chunk(request, seat, count=0)
        self.budget -= 1  # It needs a row of logits, as a token does.
        self._late_draws.add(request)
        seat.owes_draw = False

    def finish(self) -> None:
        """Completes the plan, once all of its chunks are known."""
        self._memory.features.end_plan()
        self._list_chunks()
        if self._capacity.recurrent:
            # A recurrent state cannot be read in the step that writes it, so only later plans may share these pages.
            for request in self.requests:
                assert request.seat is not None
                self._memory.prefixes.publish(request, request.seat)
        if self._capacity.states:
            self._take_snapshots()
        self.loads = self._memory.lora.take_loads()
        installs = self.plan.copies if self._capacity.background_copies else self.plan.installs
        installs.extend(load.install for load in self.loads)

    def take_masks(self) -> Masks:
        """Returns the masks that are known. A request without one gets no token from this plan, and owes a draw."""
        by_row = {}
        for draw in self.masked:
            if draw.mask:
                by_row[draw.row] = draw.mask
            else:
                self._put_off_draw(draw.request)
        self.masked = []
        return Masks(by_row)

    def _list_chunks(self) -> None:
        """Puts the chunks in the order of the result: by slot, with the late draws last."""
        slots = _column(self._chunk_fields, "slot")
        order = sorted(range(len(slots)), key=slots.__getitem__)
        if self._late_draws:
            order.sort(key=lambda index: self.requests[index] in self._late_draws)
        fields = [self._chunk_fields[index] for index in order]
        self.requests = [self.requests[index] for index in order]
        self.samples = _column(fields, "samples")
        self.chunks = PackedChunks.of(fields)
        self._chunk_fields.clear()

        self.plan.chunks = self.chunks
        if self._late_draws:
            self.plan.chunks = self.chunks[: -len(self._late_draws)]
            self.plan.late_draws = self.chunks[-len(self._late_draws) :]
        self.plan.masked_rows = [draw.row for draw in self.masked]

    def _take_snapshots(self) -> None:
        for request, chunk in zip(self.requests, self.chunks, strict=True):
            assert request.seat is not None
            self._memory.snapshots.take(request, request.seat, chunk, self.plan)

    def _sample_synchronously(self, request: Request, seat: Seat, samples: int) -> None:
        """Sends a row its last token and its guidance, and keeps the request out of later plans until the result."""
        tokens = request.progress.tokens
        guidance = request.guidance
        # A pipeline's first stage has not seen the last token, and no executor has seen the draft.
        unseen = [tokens[-1], *guidance.draft[: samples - 1]]
        for position, token in enumerate(unseen, start=len(tokens) - 1):
            self.plan.token_writes.append((seat.row, position, token))
        if guidance.proposal_length:
            self.plan.proposals[seat.row] = guidance.proposal_length
        seat.awaits_result = True

    def _put_off_draw(self, request: Request) -> None:
        index = self.requests.index(request)
        seat = request.seat
        assert seat is not None
        seat.placeholders -= self.samples[index]
        seat.awaits_result = False
        seat.owes_draw = True
        self.samples[index] = 0


def _column(chunks: Sequence[tuple[int, ...]], field: str) -> list[int]:
    return list(map(itemgetter(Chunk._fields.index(field)), chunks))


def _count_scored(request: Request, start: int, end: int) -> int:
    """Counts the positions of a chunk that must score the prompt token after them."""
    if not request.has_prompt_to_score:
        return 0
    last_position = request.prompt_length - 1
    return min(end, last_position) - start
