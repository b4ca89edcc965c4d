"""Lets requests share KV pages, by naming each full page with a hash of all that its contents depend on.

A boundary is the place after some whole pages of a row, and is counted in pages. A request can start from one if the
cache has all that the next token reads: every page of the full groups, the window of the others, and a snapshot of any
recurrent state.
"""

import hashlib
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from lorakeet.link.plan import Capacity, Pooling
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.request import PageTable, Request, Seat

# A prompt that parts from another up to this many pages before a landmark, as a new question does, finds its window.
LANDMARK_MARGIN = 16


class Prefix(NamedTuple):
    """What the cache has of a request."""

    length: int  # the boundary that it can start from
    tables: list[PageTable]  # by group: the pages that it reads from there
    snapshot: int | None  # its recurrent state there
    shared_length: int  # how far the full groups have its pages, which may be further


class PrefixCache:
    def __init__(self, capacity: Capacity, pages: Pages, states: Pages) -> None:
        self._capacity = capacity
        self._pages = pages
        self._states = states
        self._page_tokens = capacity.kv_page_tokens
        self._full_groups = range(capacity.full_groups)
        self._window_groups = range(capacity.full_groups, capacity.groups)
        # In a bidirectional model, a page's contents also depend on the tokens after it.
        self._enabled = not capacity.bidirectional

    def find(self, request: Request) -> Prefix:
        """Returns the longest prefix that a request can start from."""
        longest = self._skippable_tokens(request) // self._page_tokens
        hashes = self._hash_pages(request, longest)
        full_pages = [self._pages.find(_names(group, hashes[:longest])) for group in self._full_groups]
        shared_length = min(map(len, full_pages), default=0)
        length = self._longest_resumable(hashes, shared_length if full_pages else longest)

        tables = [PageTable(0, pages[:length]) for pages in full_pages]
        tables += self._find_windows(hashes, length)
        snapshot = None
        if length and self._capacity.states:
            [snapshot] = self._states.find([hashes[length - 1]])
        return Prefix(length, tables, snapshot, shared_length)

    def publish(self, request: Request, seat: Seat) -> None:
        """Offers a request's full pages as soon as they are planned: a reader runs in the same plan or a later one."""
        if seat.computed // self._page_tokens <= seat.published_pages:  # as after most decoded tokens
            return
        full_pages = min(seat.computed, len(request.progress.tokens)) // self._page_tokens
        if full_pages <= seat.published_pages or not self._enabled:
            return
        hashes = self._hash_pages(request, full_pages)
        for group, table in enumerate(seat.tables):
            start = max(seat.published_pages, table.start)  # A short window may pass a page before its tokens are back.
            for place, name in enumerate(_names(group, hashes[start:full_pages]), start - table.start):
                self._pages.publish(table.pages[place], name)
        seat.published_pages = full_pages

    def hash_at(self, request: Request, boundary: int) -> bytes:
        return self._hash_pages(request, boundary)[boundary - 1]

    def landmarks(self, request: Request, prefix: Prefix) -> list[int]:
        """Returns the boundaries at which windows and recurrent states are most worth keeping."""
        if not self._window_groups and not self._capacity.states:
            return []
        boundaries = {
            prefix.length,
            prefix.shared_length,  # where it parts from an earlier request, as after a system prompt
            request.adapter_from // self._page_tokens,  # up to which other adapters can share it
            (request.prompt_length - 1) // self._page_tokens,  # for the same prompt again, or a chat's next turn
        }
        return sorted(boundaries - {0})

    def is_expendable(self, seat: Seat, index: int) -> bool:
        """Tells whether a windowed page is far from any landmark. A long prompt has so many that they go first."""
        if not self._full_groups:  # Then nothing would show where requests part, and no landmark would be set there.
            return False
        return not any(index in self._window_before(landmark) for landmark in seat.landmarks)

    def renew(self, request: Request, seat: Seat) -> None:
        """Makes what a request left at its landmarks as recent as its last pages, since a hit needs both."""
        hashes = request.progress.page_hashes
        for landmark in seat.landmarks:
            if landmark > seat.published_pages:
                return
            self._states.renew(self._states.find([hashes[landmark - 1]]))
            for table in self._find_windows(hashes, landmark):
                self._pages.renew(table.pages)

    def _skippable_tokens(self, request: Request) -> int:
        if not self._enabled:
            return 0
        if request.pooling is Pooling.MEAN:  # The mean needs the hidden state of every position.
            return 0
        if request.has_prompt_to_score:
            return request.progress.scored
        return len(request.progress.tokens) - 1  # The last token must run, to give logits.

    def _longest_resumable(self, hashes: list[bytes], boundary: int) -> int:
        """Returns the last boundary, up to the given one, whose windows and snapshot are cached."""
        while boundary:
            if self._capacity.states and not self._states.find([hashes[boundary - 1]]):
                boundary -= 1
                continue
            first_missing = min((table.end for table in self._find_windows(hashes, boundary)), default=boundary)
            if first_missing == boundary:
                break
            boundary = first_missing  # The boundaries in between would read the missing page too.
        return boundary

    def _find_windows(self, hashes: list[bytes], boundary: int) -> list[PageTable]:
        """Returns each windowed group's pages before a boundary, up to the first that is missing."""
        start = self._capacity.window_start(boundary)
        return [
            PageTable(start, self._pages.find(_names(group, hashes[start:boundary]))) for group in self._window_groups
        ]

    def _window_before(self, landmark: int) -> range:
        return range(self._capacity.window_start(landmark) - LANDMARK_MARGIN, landmark)

    def _hash_pages(self, request: Request, count: int) -> list[bytes]:
        """Extends a request's chain of page hashes to at least `count`, and returns the whole chain."""
        progress = request.progress
        if not progress.hashed_as_long and self._is_past_restart(request):
            progress.hashed_as_long = True
            progress.page_hashes = []
        hashes = progress.page_hashes
        for index in range(len(hashes), count):
            parent = hashes[-1] if hashes else _root_hash(request)
            start = index * self._page_tokens
            hashes.append(_page_hash(request, parent, start=start, end=start + self._page_tokens))
        return hashes

    def _is_past_restart(self, request: Request) -> bool:
        restart_length = self._capacity.restart_length
        if not restart_length:
            return False
        if request.seat:  # Its pages stay those of a short sequence for as long as it has them.
            return not request.seat.restart_at
        return len(request.progress.tokens) > restart_length


def _names(group: int, hashes: Iterable[bytes]) -> Iterable[bytes]:
    """Tells apart the pages that the groups have for the same tokens."""
    if group == 0:
        return hashes
    suffix = bytes([group])
    return (page_hash + suffix for page_hash in hashes)


def _root_hash(request: Request) -> bytes:
    root = hashlib.sha256(request.owner + request.salt).digest()
    if request.progress.hashed_as_long:
        return root + b"long"  # Added after the hashing, so that no salt can stand for it.
    return root


def _page_hash(request: Request, parent: bytes, start: int, end: int) -> bytes:
    # The hash is cryptographic, because a collision would hand one tenant's text to another.
    page_hash = hashlib.sha256(parent)
    page_hash.update(array("I", request.progress.tokens[start:end]))
    if request.adapter and end > request.adapter_from:
        page_hash.update(f"{request.adapter.digest} from {request.adapter_from}".encode())
    for tile in request.tiles:
        if tile.start < end and tile.end > start:
            page_hash.update(tile.digest + f" at {tile.start}".encode())
    return page_hash.digest()
