"""Gives rows their KV pages, in every group, and takes back those that a window has passed.

A row takes its full groups' pages when it is admitted. In a windowed group it holds only a span of pages, which moves
along with it. Plans run in order, so a page is free for another row as soon as the row's next chunk no longer reads it.
"""

from itertools import chain, zip_longest

from lorakeet.link.plan import Capacity
from lorakeet.scheduler.policy.pages import Pages
from lorakeet.scheduler.policy.prefix_cache import Prefix, PrefixCache
from lorakeet.scheduler.policy.request import Request, Seat

# A chunk is cut to the window's length, or to this if that is more. Otherwise a large step would undo the saving.
LONGEST_WINDOW_CHUNK = 1024


class PageTables:
    def __init__(self, capacity: Capacity, pages: Pages, prefixes: PrefixCache) -> None:
        self._capacity = capacity
        self._pages = pages
        self._prefixes = prefixes
        longest_chunk = min(capacity.max_batch_tokens, max(capacity.window, LONGEST_WINDOW_CHUNK))
        self._longest_span = capacity.window_span(longest_chunk)

    def count_new(self, request: Request, prefix: Prefix) -> int:
        """Counts the pages that `start` would allocate."""
        capacity = self._capacity
        new_full = capacity.pages_for(len(request.progress.tokens)) - prefix.length
        new_windowed = self._window_end(request, capacity.window_start(prefix.length)) - prefix.length
        return capacity.full_groups * new_full + capacity.window_groups * new_windowed

    def start(self, request: Request, seat: Seat, prefix: Prefix) -> None:
        """Gives a new seat its cached prefix, and pages for the request's other tokens as far as a window reaches."""
        seat.tables = prefix.tables
        for group, table in enumerate(seat.tables):
            self._pages.share(table.pages)  # First, or an allocation could evict them.
            table_row = self._capacity.table_row(group, seat.row)
            seat.page_writes += [(table_row, index, page) for index, page in enumerate(table.pages, table.start)]
        full_end = self._capacity.pages_for(len(request.progress.tokens))
        self._extend(seat, full_end, window_end=self._window_end(request, seat.tables[-1].start))

    def count_missing(self, seat: Seat, tokens: int) -> int:
        """Counts the pages that a row lacks for a length of `tokens`."""
        end = self._capacity.pages_for(tokens)
        return sum(max(0, end - table.end) for table in seat.tables)

    def grow(self, seat: Seat, tokens: int) -> None:
        """Gives a row the pages that `count_missing` counted. They must be available."""
        end = self._capacity.pages_for(tokens)
        self._extend(seat, end, window_end=end)

    def slide(self, request: Request, seat: Seat) -> None:
        """Releases the pages behind a row's window, and takes those that are available for the tokens ahead.

        No draft may be pending, because its rejection would move the window back.
        """
        capacity = self._capacity
        table = seat.tables[-1]
        start = capacity.window_start(seat.computed // capacity.kv_page_tokens)
        if start > table.start:
            self._release_behind(seat, start)
        if seat.room < len(request.progress.tokens):
            affordable_end = table.end + self._pages.available // capacity.window_groups
            self._extend(seat, full_end=0, window_end=min(affordable_end, self._window_end(request, start)))

    def release(self, seat: Seat) -> None:
        """Releases the groups' pages place by place from the end, so that eviction shortens all of them alike."""
        if len(seat.tables) == 1:
            self._pages.release(seat.tables[0].pages)
            return
        places = zip_longest(*(reversed(table.pages) for table in seat.tables))
        last_first = [page for page in chain.from_iterable(places) if page is not None]
        self._pages.release(last_first[::-1])

    def _window_end(self, request: Request, start: int) -> int:
        """Returns how far a windowed group's pages should reach for the known tokens, if they begin at `start`."""
        capacity = self._capacity
        known_pages = capacity.pages_for(len(request.progress.tokens))
        if not capacity.window_groups:
            return known_pages
        # A request must fit when it is alone, however short that makes its chunks.
        left_by_full_groups = capacity.kv_pages - capacity.full_groups * known_pages
        span = min(self._longest_span, left_by_full_groups // capacity.window_groups)
        return min(known_pages, start + span)

    def _extend(self, seat: Seat, full_end: int, window_end: int) -> None:
        capacity = self._capacity
        for group, table in enumerate(seat.tables):
            end = full_end if group < capacity.full_groups else window_end
            table_row = capacity.table_row(group, seat.row)
            for index in range(table.end, end):
                page = self._pages.allocate()
                table.pages.append(page)
                seat.page_writes.append((table_row, index, page))
        seat.room = min(table.end for table in seat.tables) * capacity.kv_page_tokens

    def _release_behind(self, seat: Seat, start: int) -> None:
        tables = seat.tables[self._capacity.full_groups :]
        old_start = tables[0].start
        for index in range(old_start, start):
            pages = [table.pages[index - old_start] for table in tables]
            self._pages.release(pages, expendable=self._prefixes.is_expendable(seat, index))
        for table in tables:
            del table.pages[: start - old_start]
            table.start = start
