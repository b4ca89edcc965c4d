"""The memory of every state that an executor's layers declare: KV pages, and whole recurrent states."""

import math
from collections.abc import Mapping, Sequence

import torch

from lorakeet.executor.model.model import Model
from lorakeet.executor.model.state import Cache, PagedState, RecurrentState, State
from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.sizes import round_up
from lorakeet.link.plan import Capacity
from lorakeet.models.page_groups import PageGroups, StateSize

DRAFT_STATE = "(draft)"  # the name of a draft model's state, which no layer's can be
ALIGNMENT = 64  # bytes


class States:
    def __init__(self, model: Model, kernels: Kernels, capacity: Capacity, rows: Rows) -> None:
        self._recurrent = {
            name: Cache(kernels.allocate((capacity.states, *state.shape), state.dtype), rows.state_table)
            for name, state in recurrent_states(model).items()
        }
        self.caches = _paged_caches(paged_states(model), kernels, capacity, rows) | self._recurrent

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copies whole recurrent states. The order matters, since one copy's source may be a later one's target."""
        for source, target in copies:
            for cache in self._recurrent.values():
                cache.pages[target].copy_(cache.pages[source])


def paged_states(model: Model) -> dict[str, PagedState]:
    states = {name: state for name, state in model.states.items() if isinstance(state, PagedState)}
    if model.eagle:
        states[DRAFT_STATE] = model.eagle.state
    return states


def recurrent_states(model: Model) -> dict[str, RecurrentState]:
    return {name: state for name, state in model.states.items() if isinstance(state, RecurrentState)}


def size_of(state: State) -> int:
    """Returns the bytes of one page of a state, or of one row's if it is recurrent."""
    return math.prod(state.shape) * state.dtype.itemsize


def page_sizes(states: Mapping[str, PagedState]) -> dict[str, StateSize]:
    return {name: StateSize(round_up(size_of(state), ALIGNMENT), state.window) for name, state in states.items()}


def page_groups(capacity: Capacity) -> PageGroups:
    return PageGroups(capacity.full_groups, capacity.window_groups, capacity.window)


def _paged_caches(
    states: Mapping[str, PagedState], kernels: Kernels, capacity: Capacity, rows: Rows
) -> dict[str, Cache]:
    """With one group, each state has a tensor of its own. With several, all are views of one arena of pages."""
    if capacity.groups == 1 or not states:
        return {
            name: Cache(kernels.allocate((capacity.kv_pages, *state.shape), state.dtype), rows.page_tables[0])
            for name, state in states.items()
        }

    groups = page_groups(capacity)
    sizes = page_sizes(states)
    arena = kernels.allocate((capacity.kv_pages, groups.page_bytes(sizes)), torch.uint8)
    caches = {}
    for name, place in groups.place(sizes).items():
        state = states[name]
        own_bytes = arena[:, place.offset : place.offset + size_of(state)]
        pages = own_bytes.view(state.dtype).unflatten(1, state.shape)
        caches[name] = Cache(pages, rows.page_tables[place.group])
    return caches
