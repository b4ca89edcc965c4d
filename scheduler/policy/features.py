"""Which image tiles' features an executor holds, and which tiles it encodes in the next plan."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from lorakeet.link.plan import Capacity, Encoding, Placement, Plan
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.request import BASE_SLOT, ImageTile, Request, Seat


class FeatureCache:
    """Keeps the features of image tiles in pages, named by their content.

    Plans run in order, so a tile's pages are held only until the plan that reads the last of them has been made.
    """

    def __init__(self, capacity: Capacity, events: Counter[str]) -> None:
        self.pages = Pages(capacity.feature_pages)
        self._capacity = capacity
        self._events = events
        self._partly_read: dict[Request, Sequence[int]] = {}  # the pages of the tile that its last chunk ended in
        self._to_release: list[Sequence[int]] = []  # at the end of the plan, by tile
        self._budget = 0  # image tokens that the plan can still encode
        self._out_of_pages = False  # in this plan

    def begin_plan(self) -> None:
        self._release_finished_tiles()
        self._budget = self._capacity.image_tokens
        self._out_of_pages = False

    def end_plan(self) -> None:
        self._release_finished_tiles()

    def place(self, request: Request, seat: Seat, count: int, slot: int, plan: Plan) -> int:
        """Puts the features for a request's next `count` tokens in a plan. Returns how many of the tokens can run."""
        start = seat.computed
        end = start + count
        tiles_done = bisect_right(request.tiles, start, key=lambda tile: tile.end)
        for tile in request.tiles[tiles_done:]:
            if tile.start >= end:
                break
            position = max(start, tile.start)
            pages = self._partly_read.pop(request, None)
            if not pages:
                pages = self._find_or_encode(request, tile, slot, plan)
            if not pages:
                return position - start
            placement = Placement(
                row=seat.row,
                position=position,
                count=min(end, tile.end) - position,
                pages=pages,
                offset=position - tile.start,
            )
            plan.placements.append(placement)
            if tile.end > end:
                self._partly_read[request] = pages
            else:
                self._to_release.append(pages)
        return count

    def release(self, request: Request) -> None:
        """Lets go of a request's partly read tile, though not before the end of a plan that is being made."""
        pages = self._partly_read.pop(request, None)
        if pages:
            self._to_release.append(pages)

    def check(self) -> None:
        self.pages.check()
        held_tiles = [*self._partly_read.values(), *self._to_release]
        held_pages = set(chain.from_iterable(held_tiles))
        assert len(held_pages) == self.pages.in_use, "feature pages do not add up"

    def _find_or_encode(self, request: Request, tile: ImageTile, slot: int, plan: Plan) -> list[int] | None:
        """Returns the pages that will hold a tile's features, or None if the tile must wait for a later plan."""
        if self._out_of_pages:  # An older request waits for pages, and later ones must not keep taking them.
            return None
        visual_digest = request.adapter.visual_digest if request.adapter else ""
        hashes = self._page_hashes(tile, request.owner, visual_digest)
        cached_pages = self.pages.find(hashes)
        if len(cached_pages) == len(hashes):
            self.pages.share(cached_pages)
            self._events["cached_image_tiles"] += 1
            return cached_pages

        if plan.encodings and tile.count > self._budget:
            self._budget = 0  # Smaller tiles must not keep passing it.
            return None
        if len(hashes) > self.pages.available:
            self._out_of_pages = True
            return None

        pages = [self.pages.allocate() for _ in hashes]
        for page, page_hash in zip(pages, hashes, strict=True):
            self.pages.publish(page, page_hash)
        encoder_slot = slot if visual_digest else BASE_SLOT
        plan.encodings.append(Encoding(slot=encoder_slot, pixels=tile.pixels, count=tile.count, pages=pages))
        self._budget -= tile.count
        request.progress.encoded_tiles += 1
        self._events["encoded_image_tiles"] += 1
        return pages

    def _page_hashes(self, tile: ImageTile, owner: bytes, visual_digest: str) -> list[bytes]:
        offsets = range(0, tile.count, self._capacity.kv_page_tokens)
        return [tile.digest + owner + f"{visual_digest} {offset}".encode() for offset in offsets]

    def _release_finished_tiles(self) -> None:
        while self._to_release:
            self.pages.release(self._to_release.pop())
