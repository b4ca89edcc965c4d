"""The scheduler's account of one replica's memory: rows, KV pages, the adapter pool and image features."""

from collections import Counter
from collections.abc import Collection

from lorakeet.link.plan import Capacity
from lorakeet.scheduler.policy.features import FeatureCache
from lorakeet.scheduler.policy.lora_state import LoraState
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.prefix_cache import PrefixCache
from lorakeet.scheduler.policy.request import BASE_SLOT, Request, Seat


class ReplicaMemory:
    def __init__(self, capacity: Capacity, events: Counter[str]) -> None:
        self.capacity = capacity
        self.free_rows = list(reversed(range(capacity.rows)))  # a stack
        self.pages = Pages(capacity.kv_pages)
        # In a bidirectional model, a page's contents also depend on the tokens after it.
        self.prefixes = PrefixCache(self.pages, capacity.kv_page_tokens, enabled=not capacity.bidirectional)
        self.lora = LoraState(capacity, events)
        self.features = FeatureCache(capacity, events)

    def take_seat(self, request: Request) -> Seat:
        """Gives a request a free row, with no pages yet. Its adapter must be resident."""
        seat = Seat(row=self.free_rows.pop(), slot=BASE_SLOT)
        if request.adapter:
            seat.slot = self.lora.bind(seat.row, request.adapter)
        request.seat = seat
        return seat

    def free_seat(self, request: Request) -> None:
        """Takes back all that a request holds. No pending plan may include the request."""
        seat = request.seat
        assert seat is not None
        self.pages.release(seat.pages)
        self.lora.unbind(seat.row)
        self.free_rows.append(seat.row)
        request.seat = None

    def check(self, seats: Collection[Seat]) -> None:
        """Asserts that everything is either free or held by one of `seats`."""
        self.pages.check()
        self.lora.check()
        self.features.check()
        assert len(seats) + len(self.free_rows) == self.capacity.rows, "rows do not add up"
        held_pages = {page for seat in seats for page in seat.pages}
        assert len(held_pages) == self.pages.in_use, "KV pages do not add up"
