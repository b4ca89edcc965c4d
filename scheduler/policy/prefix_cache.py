"""Lets requests share KV pages, by naming each full page with a hash of all that its contents depend on."""

import hashlib
from array import array

from lorakeet.link.plan import Pooling
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.request import Request, Seat


class PrefixCache:
    def __init__(self, pages: Pages, page_tokens: int, enabled: bool) -> None:
        self._pages = pages
        self._page_tokens = page_tokens
        self._enabled = enabled

    def find(self, request: Request) -> list[int]:
        """Returns the cached pages that a request can start from."""
        if not self._enabled:
            return []
        if request.pooling is Pooling.MEAN:  # The mean needs the hidden state of every position.
            return []
        skippable_tokens = len(request.progress.tokens) - 1  # The last token must run, to give logits.
        if request.has_prompt_to_score:
            skippable_tokens = request.progress.scored
        count = skippable_tokens // self._page_tokens
        hashes = self._hash_pages(request, count)
        return self._pages.find(hashes[:count])

    def publish(self, request: Request, seat: Seat) -> None:
        """Offers a request's full pages as soon as they are planned: a reader runs in the same plan or a later one."""
        full_pages = min(seat.computed, len(request.progress.tokens)) // self._page_tokens
        if full_pages <= seat.published_pages or not self._enabled:
            return
        hashes = self._hash_pages(request, full_pages)
        for index in range(seat.published_pages, full_pages):
            self._pages.publish(seat.pages[index], hashes[index])
        seat.published_pages = full_pages

    def _hash_pages(self, request: Request, count: int) -> list[bytes]:
        """Extends a request's chain of page hashes to at least `count`, and returns the whole chain."""
        hashes = request.progress.page_hashes
        for index in range(len(hashes), count):
            parent = hashes[-1] if hashes else _root_hash(request)
            start = index * self._page_tokens
            hashes.append(_page_hash(request, parent, start=start, end=start + self._page_tokens))
        return hashes


def _root_hash(request: Request) -> bytes:
    return hashlib.sha256(request.owner + request.salt).digest()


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
