"""A pool of pages with reference counts, for KV pages, recurrent states and image features."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Pages:
    """A page can be published under a hash of its contents. It then stays cached, even unused, until it is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._users: dict[int, int] = {}  # by page, for the pages in use
        self._next_untouched = 0  # Pages from here on were never used.
        self._blank: list[int] = []  # unused and unpublished
        self._cached: OrderedDict[int, None] = OrderedDict()  # unused and published, oldest first
        self._expendable: OrderedDict[int, None] = OrderedDict()  # likewise, but all evicted before those
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.total - len(self._users)

    def count_unused(self, pages: Iterable[int]) -> int:
        return sum(1 for page in pages if page not in self._users)

    def allocate(self) -> int:
        """Returns a page with one user. A page must be available."""
        if self._blank:
            page = self._blank.pop()
        elif self._next_untouched < self.total:
            page = self._next_untouched
            self._next_untouched += 1
        else:
            page = self._evict_oldest()
        self._users[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        """Adds a user to each of the pages that `find` returned."""
        for page in pages:
            users = self._users.get(page, 0)
            if not users:
                self._uncache(page)
            self._users[page] = users + 1

    def release(self, pages: Sequence[int], expendable: bool = False) -> None:
        """Takes a user from each page. Expendable ones are unlikely to be wanted again."""
        cache = self._expendable if expendable else self._cached
        # Backwards, so that a prefix outlives the pages that are useless without it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] > 0:
                continue
            del self._users[page]
            if page in self._hash_of:
                cache[page] = None
            else:
                self._blank.append(page)

    def renew(self, pages: Sequence[int], expendable: bool = False) -> None:
        """Counts pages that `find` returned as just used."""
        self.share(pages)
        self.release(pages, expendable)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Lets `find` return a page in use, unless it is already published or a twin of it is in use."""
        if page in self._hash_of:
            return
        twin = self._page_of.get(page_hash)
        if twin is not None:
            if twin in self._users:
                return
            # The twin is older, so the hash would be evicted with it while this page still had the contents.
            self._uncache(twin)
            del self._hash_of[twin]
            self._blank.append(twin)
        self._page_of[page_hash] = page
        self._hash_of[page] = page_hash

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages that are published under `hashes`, up to the first that is missing."""
        pages = []
        for page_hash in hashes:
            page = self._page_of.get(page_hash)
            if page is None:
                break
            pages.append(page)
        return pages

    def check(self) -> None:
        untouched = self.total - self._next_untouched
        unused = untouched + len(self._blank) + len(self._cached) + len(self._expendable)
        assert unused == self.available, "KV pages do not add up"

    def _uncache(self, page: int) -> None:
        if page in self._cached:
            del self._cached[page]
        else:
            del self._expendable[page]

    def _evict_oldest(self) -> int:
        cache = self._expendable or self._cached
        page, _ = cache.popitem(last=False)
        page_hash = self._hash_of.pop(page)
        del self._page_of[page_hash]
        return page
