"""Divides --kv-memory into KV pages and whole recurrent states, and says how long a context they hold."""

import logging
from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from lorakeet.common.errors import StartupError
from lorakeet.common.sizes import exact_size, format_size
from lorakeet.executor.model.model import Model
from lorakeet.executor.step.states import page_groups, page_sizes, paged_states, recurrent_states, size_of
from lorakeet.link.plan import Capacity
from lorakeet.models.page_groups import choose_groups

log = logging.getLogger(__name__)

STATES_PER_ROW = 4  # at most: its own, and snapshots
# The scheduler names prefixes by pages even if no layer keeps any, and each then costs it about this many bytes.
EMPTY_PAGE_BYTES = 256


class Sizes(NamedTuple):
    """In bytes, on the executor of the replica where each is largest."""

    page: int
    state: int  # all of one row's recurrent layers, or 0


def with_layer_kinds(capacity: Capacity, model: Model) -> Capacity:
    """Adds the groups of pages, and one recurrent state if any stage of the model keeps such."""
    parallel = model.parallel
    groups = choose_groups(page_sizes(paged_states(model)), capacity.max_context, parallel.maximum)
    recurrent_layers = parallel.maximum(len(recurrent_states(model)))
    return replace(
        capacity,
        full_groups=groups.full,
        window_groups=groups.windowed,
        window=groups.window,
        states=1 if recurrent_layers else 0,
    )


def agree_on_sizes(model: Model, capacity: Capacity) -> Sizes:
    page = page_groups(capacity).page_bytes(page_sizes(paged_states(model)))
    state = sum(size_of(state) for state in recurrent_states(model).values())
    return Sizes(page=model.parallel.maximum(page) or EMPTY_PAGE_BYTES, state=model.parallel.maximum(state))


def most_useful(capacity: Capacity, sizes: Sizes) -> int:
    """Returns the memory in which every row has the whole context, with all of it left in the prefix cache."""
    return capacity.rows * (_whole_row(capacity, sizes) + STATES_PER_ROW * sizes.state)


def with_memory(capacity: Capacity, memory: int, sizes: Sizes, needed_tokens: int) -> Capacity:
    needed_for_pages = capacity.least_pages(needed_tokens) * sizes.page
    if memory < needed_for_pages + sizes.state:
        raise StartupError(_too_small(memory, max(needed_tokens, capacity.kv_page_tokens), needed_for_pages, sizes))

    if sizes.state:
        states = _count_states(capacity, memory, sizes, needed_for_pages)
        capacity = replace(capacity, states=states, rows=min(capacity.rows, states))
        memory -= states * sizes.state
    pages = memory // sizes.page
    lengths = range(1, capacity.max_context + 1)
    longest = bisect_right(lengths, pages, key=capacity.least_pages)
    return replace(capacity, kv_pages=pages, max_context=longest)


def report(capacity: Capacity, sizes: Sizes) -> None:
    if capacity.window_groups:
        log.info(
            "Sliding layers keep only their last %d tokens, so the whole context needs %s of the KV cache.",
            capacity.window,
            format_size(capacity.least_pages(capacity.max_context) * sizes.page),
        )
    if capacity.states:
        log.info(
            "Recurrent states: %s for %d, of which up to %d serve running requests and the rest the prefix cache.",
            format_size(capacity.states * sizes.state),
            capacity.states,
            capacity.rows,
        )


def _count_states(capacity: Capacity, memory: int, sizes: Sizes, needed_for_pages: int) -> int:
    """States get half of the memory, or more if a whole context's pages are smaller than a state.

    They leave the pages that are needed. They also give up to half of their share, if the whole context then fits.
    """
    pages_beside_a_state = min(sizes.state, _whole_row(capacity, sizes))
    share = memory // (sizes.state + pages_beside_a_state)
    whole_context = capacity.least_pages(capacity.max_context) * sizes.page
    room = (memory - whole_context) // sizes.state
    if room < share / 2:
        room = (memory - needed_for_pages) // sizes.state
    return max(1, min(share, room, STATES_PER_ROW * capacity.rows))


def _whole_row(capacity: Capacity, sizes: Sizes) -> int:
    return capacity.groups * capacity.pages_for(capacity.max_context) * sizes.page


def _too_small(memory: int, tokens: int, needed_for_pages: int, sizes: Sizes) -> str:
    needed = exact_size(needed_for_pages + sizes.state)
    if sizes.state:
        needed += f", of which a request's recurrent state takes {exact_size(sizes.state)}"
    return (
        f"a KV cache of {exact_size(memory)} is too small: a context of {tokens} tokens needs {needed}; "
        "raise --kv-memory or lower --max-context"
    )
