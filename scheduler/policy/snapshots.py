"""Hands out whole recurrent states: one to each running row, and the rest as snapshots for the prefix cache.

A snapshot is a copy of a row's state at a page boundary. It is named by that page's hash, and has no user, so it stays
only until its memory is needed.
"""

from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Capacity, Plan
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.prefix_cache import Prefix, PrefixCache
from lorakeet.scheduler.policy.request import Request, Seat

SPACING = 16  # the fewest pages between the snapshots along a long prompt


class Snapshots:
    def __init__(self, capacity: Capacity, states: Pages, prefixes: PrefixCache) -> None:
        self._page_tokens = capacity.kv_page_tokens
        self._states = states
        self._prefixes = prefixes

    def start(self, seat: Seat, prefix: Prefix, plan: Plan) -> None:
        """Gives a new seat a state, and restores the prefix's into it. At position 0 the layers start from zeros."""
        seat.last_snapshot = prefix.length
        if prefix.snapshot is None:
            seat.state = self._states.allocate()
            return
        self._states.renew([prefix.snapshot])
        seat.state = self._states.allocate()  # If nothing else is available, this is the snapshot itself.
        if seat.state != prefix.snapshot:
            plan.restores.append((prefix.snapshot, seat.state))

    def cut(self, request: Request, seat: Seat, count: int) -> int:
        """Returns how many of a row's next `count` tokens should run, so that they end where a snapshot is due."""
        start = seat.computed // self._page_tokens
        end = (seat.computed + count) // self._page_tokens
        if start == end:
            return count
        boundaries = [boundary for boundary in seat.landmarks if start < boundary < end]
        for boundary in [*boundaries, end]:
            if self._is_due(request, seat, boundary):
                return boundary * self._page_tokens - seat.computed
        return count

    def take(self, request: Request, seat: Seat, chunk: Chunk, plan: Plan) -> None:
        """Copies a row's state after a chunk, if that is due. Only later plans may restore it."""
        boundary, remainder = divmod(chunk.start + chunk.count, self._page_tokens)
        if remainder or not self._is_due(request, seat, boundary):
            return
        if seat.last_snapshot and seat.last_snapshot not in seat.landmarks:
            # One long prompt must not push out everyone else's snapshots.
            self._states.renew(self._find(request, seat.last_snapshot), expendable=True)
        snapshot = self._states.allocate()
        self._states.publish(snapshot, self._prefixes.hash_at(request, boundary))
        self._states.release([snapshot])
        plan.snapshots.append((seat.state, snapshot))
        seat.last_snapshot = boundary

    def _is_due(self, request: Request, seat: Seat, boundary: int) -> bool:
        # A chunk that stops short of the last known token has neither a draft nor a token that is yet to be sampled.
        if boundary * self._page_tokens >= len(request.progress.tokens):
            return False
        is_wanted = boundary in seat.landmarks or boundary - seat.last_snapshot >= SPACING
        if not is_wanted or not self._states.available:
            return False
        return not self._find(request, boundary)

    def _find(self, request: Request, boundary: int) -> list[int]:
        return self._states.find([self._prefixes.hash_at(request, boundary)])
