"""KV pages, with reference counts. A page that nobody uses keeps its contents until another is needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Pages:
    def __init__(self, total: int) -> None:
        self.total = total
        self._users: dict[int, int] = {}
        self._fresh = 0  # pages from here on were never used
        self._blank: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # unused, oldest first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - len(self._users)

    def users(self, page: int) -> int:
        return self._users.get(page, 0)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._fresh < self.total:
            page, self._fresh = self._fresh, self._fresh + 1
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._users[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a prefix outlives the pages that are useless without it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0:
                del self._users[page]
                if page in self._hash_of:
                    self._cached[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        if page not in self._hash_of and self._page_of.setdefault(page_hash, page) == page:
            self._hash_of[page] = page_hash

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for page_hash in hashes:
            if (page := self._page_of.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._users[page] = self.users(page) + 1

    def check(self) -> None:
        idle = len(self._blank) + len(self._cached) + self.total - self._fresh
        assert idle == self.available, "KV pages do not add up"
