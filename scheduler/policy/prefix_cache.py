"""Names each full KV page by a hash of all that its contents depend on."""

import hashlib
from array import array

from lorakeet.link.plan import Pooling
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.request import Request


class PrefixCache:
    def __init__(self, pages: Pages, page_tokens: int) -> None:
        self._pages = pages
        self._page_tokens = page_tokens

    def find(self, request: Request) -> list[int]:
        """Pages that the request can skip. It must still run its last token, and all that it has yet to score."""
        if request.pooling is Pooling.MEAN:
            return []
        count = (request.scored if request.unscored else len(request.tokens) - 1) // self._page_tokens
        return self._pages.find(self._hashes(request, count)[:count])

    def publish(self, request: Request) -> None:
        """Offers its full pages as soon as they are planned: a later reader runs in the same plan or after it."""
        full = min(request.computed, len(request.tokens)) // self._page_tokens
        if full > request.published:
            hashes = self._hashes(request, full)
            for index in range(request.published, full):
                self._pages.publish(request.pages[index], hashes[index])
            request.published = full

    def _hashes(self, request: Request, count: int) -> list[bytes]:
        hashes = request.page_hashes
        for index in range(len(hashes), count):
            end = (index + 1) * self._page_tokens
            # Cryptographic, because a collision would hand one tenant's text to another.
            page_hash = hashlib.sha256(hashes[-1] if hashes else hashlib.sha256(request.owner + request.salt).digest())
            page_hash.update(array("I", request.tokens[end - self._page_tokens : end]))
            if request.adapter and end > request.adapter_from:
                page_hash.update(f"{request.adapter.digest} from {request.adapter_from}".encode())
            for tile in request.tiles:
                if tile.start < end and tile.end > end - self._page_tokens:
                    page_hash.update(tile.digest + f" at {tile.start}".encode())
            hashes.append(page_hash.digest())
        return hashes
