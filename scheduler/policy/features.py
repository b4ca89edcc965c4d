"""Which image tiles' features an executor holds, and which it encodes in the next plan."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

from lorakeet.link.plan import Capacity, Encoding, Placement, Plan
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.request import ImageTile, Request


class FeatureCache:
    """Plans run in order, so a tile is held only until the plan that reads the last of it has been made."""

    def __init__(self, capacity: Capacity, events: Counter[str]) -> None:
        self._events = events
        self.pages = Pages(capacity.feature_pages)
        self._page_tokens, self._step_tokens = capacity.kv_page_tokens, capacity.image_tokens
        self._unfinished: dict[Request, Sequence[int]] = {}  # the pages of the tile that its last chunk ended in
        self._finished: list[Sequence[int]] = []
        self._budget, self._blocked = 0, False

    def begin_plan(self) -> None:
        self.end_plan()
        self._budget, self._blocked = self._step_tokens, False

    def cover(self, request: Request, tokens: int, slot: int, plan: Plan) -> int:
        """Arranges the features of the request's next tokens, and returns how many of them can run."""
        assert request.row is not None
        start, end = request.computed, request.computed + tokens
        for tile in request.tiles[bisect_right(request.tiles, start, key=lambda tile: tile.end) :]:
            if tile.start >= end:
                break
            first = max(start, tile.start)
            if not (pages := self._unfinished.pop(request, None) or self._obtain(request, tile, slot, plan)):
                return first - start
            plan.placements.append(Placement(request.row, first, min(end, tile.end) - first, pages, first - tile.start))
            if tile.end > end:
                self._unfinished[request] = pages
            else:
                self._finished.append(pages)
        return tokens

    def end_plan(self) -> None:
        while self._finished:
            self.pages.release(self._finished.pop())

    def release(self, request: Request) -> None:
        """From the end of the plan being made, which may read its tile, or else of the next."""
        if pages := self._unfinished.pop(request, None):
            self._finished.append(pages)

    def check(self) -> None:
        self.pages.check()
        held = {page for pages in (*self._unfinished.values(), *self._finished) for page in pages}
        assert len(held) == self.pages.total - self.pages.available, "feature pages do not add up"

    def _obtain(self, request: Request, tile: ImageTile, slot: int, plan: Plan) -> list[int] | None:
        if self._blocked:  # An older request waits for pages, and later ones must not keep taking them.
            return None
        visual = request.adapter.visual_digest if request.adapter else ""
        hashes = [
            tile.digest + request.owner + f"{visual} {at}".encode() for at in range(0, tile.count, self._page_tokens)
        ]
        if len(pages := self.pages.find(hashes)) == len(hashes):
            self.pages.share(pages)
            self._events["cached_image_tiles"] += 1
            return pages
        if plan.encodings and tile.count > self._budget:
            self._budget = 0
            return None
        if len(hashes) > self.pages.available:
            self._blocked = True
            return None
        pages = [self.pages.allocate() for _ in hashes]
        for page, page_hash in zip(pages, hashes, strict=True):
            self.pages.publish(page, page_hash)
        plan.encodings.append(Encoding(slot if visual else 0, tile.pixels, tile.count, pages))
        self._budget -= tile.count
        request.encoded_tiles += 1
        self._events["encoded_image_tiles"] += 1
        return pages
