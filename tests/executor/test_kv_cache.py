"""How states are dealt into groups of pages, and how --kv-memory is divided."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.common.errors import StartupError
from lorakeet.executor.process.kv_cache import Sizes, with_memory
from lorakeet.link import wire
from lorakeet.link.plan import Admission, Capacity, Plan, Sampling
from lorakeet.models.page_groups import MAX_GROUPS, PageGroups, StateSize, choose_groups

KIB = 1 << 10
MIB = 1 << 20
CAPACITY = Capacity(
    rows=256,
    max_context=32768,
    max_batch_tokens=4096,
    kv_pages=1,
    kv_page_tokens=16,
    adapter_slots=1,
    adapter_pages=1,
    adapter_page_bytes=KIB,
)
RECURRENT = replace(CAPACITY, states=1)
QWEN3_5 = Sizes(page=16 * 12 * KIB, state=19 * MIB)  # of the 0.8B model


def layers(full, sliding, window, full_bytes=KIB):
    sizes = [StateSize(full_bytes, None)] * full + [StateSize(KIB, window)] * sliding
    return {str(index): size for index, size in enumerate(sizes)}


def alone(value):
    return value


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (layers(30, 0, 0), PageGroups()),
        (layers(0, 32, 4096), PageGroups(0, 1, 4096)),
        (layers(0, 32, 32768), PageGroups()),
        (layers(13, 13, 4096), PageGroups(1, 1, 4096)),
        (layers(4, 22, 512), PageGroups(1, 6, 512)),
        (layers(5, 29, 1024), PageGroups(1, 6, 1024)),
        (layers(3, 12, 512, full_bytes=2 * KIB), PageGroups(1, 2, 512)),
        (layers(27, 1, 4096), PageGroups()),
    ],
    ids=["Llama", "Mistral", "window as context", "Gemma 2", "Gemma 3 1B", "Gemma 3 4B", "Gemma 4", "one sliding"],
)
def test_groups_of_real_layer_patterns(states, expected):
    assert choose_groups(states, CAPACITY.max_context, alone) == expected


@given(st.lists(st.builds(StateSize, st.integers(1, 9), st.sampled_from([None, 5, 20, 5000])), max_size=20))
def test_states_never_overlap_and_keep_all_that_they_read(sizes):
    states = {str(index): size for index, size in enumerate(sizes)}
    groups = choose_groups(states, 1000, alone)
    places = groups.place(states)
    assert 1 <= groups.full + groups.windowed <= MAX_GROUPS
    for name, place in places.items():
        assert place.offset + states[name].page_bytes <= groups.page_bytes(states)
        if place.group >= groups.full:
            assert states[name].window <= groups.window
    for first, second in pairwise(sorted(places, key=places.get)):
        if places[first].group == places[second].group:
            assert places[first].offset + states[first].page_bytes <= places[second].offset


@pytest.mark.parametrize("states", [layers(4, 22, 512), layers(5, 29, 1024), layers(8, 40, 1024)])
def test_gemma_3_holds_8000_tokens_in_a_third_of_what_full_layers_need(states):
    groups = choose_groups(states, CAPACITY.max_context, alone)
    capacity = replace(CAPACITY, full_groups=groups.full, window_groups=groups.windowed, window=groups.window)
    memory = len(states) * KIB * (8000 // 16) // 3
    capacity = with_memory(capacity, memory, Sizes(groups.page_bytes(states), state=0), needed_tokens=8000)
    assert capacity.max_context >= 8000
    assert capacity.least_pages(capacity.max_context) <= capacity.kv_pages
    assert capacity.least_pages(capacity.max_context + 1) > capacity.kv_pages


def test_eight_rows_of_a_small_qwen3_5_fit_in_512_mib_with_snapshots():
    capacity = with_memory(RECURRENT, 512 * MIB, QWEN3_5, needed_tokens=1)
    assert capacity.states >= 12
    assert capacity.rows == capacity.states
    assert capacity.max_context >= 8 * 2048
    assert capacity.states * QWEN3_5.state + capacity.kv_pages * QWEN3_5.page <= 512 * MIB


def test_states_yield_some_of_their_share_to_the_whole_context():
    capacity = with_memory(RECURRENT, 600 * MIB, QWEN3_5, needed_tokens=1)
    assert capacity.max_context == RECURRENT.max_context
    assert capacity.states == (600 - 384) // 19


def test_one_state_and_the_context_are_enough_and_less_is_refused():
    needed = QWEN3_5.state + 8000 // 16 * QWEN3_5.page
    capacity = with_memory(RECURRENT, needed, QWEN3_5, needed_tokens=8000)
    assert (capacity.states, capacity.rows, capacity.max_context) == (1, 1, 8000)
    with pytest.raises(StartupError, match=r"8000 tokens needs .* recurrent state takes .*19.* raise --kv-memory"):
        with_memory(RECURRENT, needed - 1, QWEN3_5, needed_tokens=8000)


def test_states_and_their_copies_cross_the_link():
    admission = Admission(row=1, tokens=[5], prompt_length=1, sampling=Sampling(), state=7)
    plan = Plan(1, 2, admissions=[admission], restores=[(3, 7), (0, 3)], snapshots=[(7, 4)])
    assert wire.decode_plan(wire.encode_plan(plan, rank=0)) == plan
