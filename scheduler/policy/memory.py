"""The scheduler's account of one replica's memory: rows, KV pages, recurrent states, adapters and image features."""

from collections import Counter
from collections.abc import Collection

from lorakeet.link.plan import Capacity, Plan
from lorakeet.scheduler.policy.features import FeatureCache
from lorakeet.scheduler.policy.lora_state import LoraState
from lorakeet.scheduler.policy.page_tables import PageTables
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.prefix_cache import Prefix, PrefixCache
from lorakeet.scheduler.policy.request import BASE_SLOT, Request, Seat
from lorakeet.scheduler.policy.snapshots import Snapshots


class ReplicaMemory:
    def __init__(self, capacity: Capacity, events: Counter[str]) -> None:
        self.capacity = capacity
        self.free_rows = list(reversed(range(capacity.rows)))  # a stack
        self.pages = Pages(capacity.kv_pages)
        self.states = Pages(capacity.states)
        self.prefixes = PrefixCache(capacity, self.pages, self.states)
        self.tables = PageTables(capacity, self.pages, self.prefixes)
        self.snapshots = Snapshots(capacity, self.states, self.prefixes)
        self.lora = LoraState(capacity, events)
        self.features = FeatureCache(capacity, events)

    def take_seat(self, request: Request, prefix: Prefix, plan: Plan) -> Seat:
        """Gives a request a free row that starts from `prefix`. Its adapter must be resident, and pages available."""
        seat = Seat(row=self.free_rows.pop(), slot=BASE_SLOT)
        if request.adapter:
            seat.slot = self.lora.bind(seat.row, request.adapter)
        if len(request.progress.tokens) <= self.capacity.restart_length:
            seat.restart_at = self.capacity.restart_length
        seat.computed = prefix.length * self.capacity.kv_page_tokens
        seat.published_pages = prefix.length
        seat.landmarks = self.prefixes.landmarks(request, prefix)
        self.tables.start(request, seat, prefix)
        if self.capacity.states:  # There are at least as many as rows.
            self.snapshots.start(seat, prefix, plan)
        request.seat = seat
        return seat

    def free_seat(self, request: Request) -> None:
        """Takes back all that a request holds. No pending plan may include the request."""
        seat = request.seat
        assert seat is not None
        self.tables.release(seat)
        self.prefixes.renew(request, seat)
        if self.capacity.states:
            self.states.release([seat.state])
        self.lora.unbind(seat.row)
        self.free_rows.append(seat.row)
        request.seat = None

    def check(self, seats: Collection[Seat]) -> None:
        """Asserts that everything is either free or held by one of `seats`."""
        self.pages.check()
        self.states.check()
        self.lora.check()
        self.features.check()
        assert len(seats) + len(self.free_rows) == self.capacity.rows, "rows do not add up"
        held_pages = {page for seat in seats for table in seat.tables for page in table.pages}
        assert len(held_pages) == self.pages.in_use, "KV pages do not add up"
        if self.capacity.states:
            held_states = {seat.state for seat in seats}
            assert len(held_states) == len(seats) == self.states.in_use, "recurrent states do not add up"
