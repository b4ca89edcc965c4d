"""The planner against a fake executor, in which any misuse of memory changes a token."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.link.plan import Sampling
from lorakeet.scheduler.policy import isolation, lora_state, prefix_cache, snapshots
from lorakeet.scheduler.policy.request import End, ImageTile, Request
from tests.scheduler.policy.fake_executor import PAGE, adapter, output_alone
from tests.scheduler.policy.simulation import Simulation, capacity

STOP_TOKEN = 0
WATCHED_TOKEN = 5
WEIGHTS = {"a": 1, "b": 3, "c": 1}  # by tenant
PAST_THE_PROMPT = 99


@st.composite
def capacities(draw):
    kv_pages = draw(st.integers(1, 16))
    return capacity(
        rows=draw(st.integers(1, 6)),
        max_context=min(40, kv_pages * PAGE),
        max_batch_tokens=draw(st.integers(1, 40)),
        kv_pages=kv_pages,
        adapter_slots=draw(st.integers(1, 4)),
        adapter_pages=draw(st.integers(1, 8)),
        feature_pages=draw(st.integers(2, 6)),
        image_tokens=draw(st.integers(1, 12)),
        recurrent=draw(st.booleans()),
        stages=draw(st.integers(1, 2)),
        background_copies=draw(st.booleans()),
    )


@st.composite
def capacities_by_layer_kind(draw):
    """Any mix of full, windowed and recurrent layers, in little more memory than the context needs."""
    sizes = draw(capacities())
    full_groups, window_groups = draw(st.sampled_from([(1, 0), (0, 1), (1, 1), (1, 3), (2, 2)]))
    sizes = replace(
        sizes,
        max_context=draw(st.sampled_from([9, 40, 70, 100])),
        full_groups=full_groups,
        window_groups=window_groups,
        window=draw(st.integers(2, 14)) if window_groups else 0,
        restart_length=draw(st.sampled_from([0, 0, 6, 16, 33])),
    )
    if not window_groups or draw(st.booleans()):
        sizes = replace(sizes, states=sizes.rows + draw(st.integers(0, 5)))
    spare_pages = draw(st.sampled_from([0, 1, 5, 20, 60]))
    return replace(sizes, kv_pages=sizes.least_pages(sizes.max_context) + spare_pages)


def random_request(rng, context, adapters):
    # There are few distinct prompts, so that prefixes are shared.
    prompt = rng.choices([1, 2], weights=[12, 1], k=rng.randint(1, context - 1))
    max_tokens = rng.randint(0, context - len(prompt))
    sampling = Sampling(stop_token_ids=frozenset(rng.choice([[], [STOP_TOKEN]])))
    tenant = rng.choice("aabc")
    request = Request(prompt, max_tokens, sampling, tenant=tenant, weight=WEIGHTS[tenant])
    request.adapter = rng.choice([None, *adapters])
    request.guidance.synchronous = rng.random() < 0.2
    request.guidance.is_masked = rng.random() < 0.3
    if not (request.guidance.synchronous or request.guidance.is_masked) and rng.random() < 0.6:
        request.may_cruise = True
        request.watched_ids = rng.choice([(), (WATCHED_TOKEN,)])
    request.score_prompt = not max_tokens or rng.random() < 0.2
    if request.adapter and rng.random() < 0.3:
        request.adapter_from = rng.randrange(len(prompt))
    if not request.adapter_from:
        request.tiles = random_tiles(rng, len(prompt))
    return request


def follow_up(rng, earlier, context):
    """Goes on from an earlier request, as a chat's next turn does."""
    kept = rng.randint(earlier.prompt_length, len(earlier.progress.tokens))
    prompt = [*earlier.progress.tokens[:kept], *rng.choices([1, 2], k=rng.randrange(9))][: context - 1]
    max_tokens = rng.randint(1, context - len(prompt))
    return Request(
        prompt, max_tokens, Sampling(), earlier.adapter, earlier.adapter_from, tiles=earlier.tiles, tenant="c"
    )


def random_tiles(rng, prompt_length):
    tiles = []
    start = rng.choice([0, 3, PAST_THE_PROMPT, PAST_THE_PROMPT])
    while True:
        picture = rng.randint(1, 4)
        tile = ImageTile(start, count=2 * picture - 1, digest=bytes([picture]), pixels=picture)
        if tile.end > prompt_length:
            return tiles
        tiles.append(tile)
        start = tile.end + rng.choice([0, 1, PAST_THE_PROMPT])


def do_something_random(rng, world, adapters):
    chances = {"add": 30, "follow up": 10, "cancel": 6, "pin": 2, "unpin": 6, "crash": 3, "nothing": 43}
    [action] = rng.choices(list(chances), weights=chances.values())
    lora = world.planner.memory.lora
    some_adapter = rng.choice(adapters)
    if action == "add":
        world.add(random_request(rng, world.capacity.max_context, adapters))
    elif action == "follow up" and world.output:
        world.add(follow_up(rng, rng.choice(list(world.output)), world.capacity.max_context))
    elif action == "cancel" and world.unfinished():
        world.cancel(rng.choice(world.unfinished()))
    elif action == "pin" and lora.can_ever_hold(some_adapter):
        lora.pin(some_adapter)
    elif action == "unpin":
        lora.unpin(some_adapter.digest)
    elif action == "crash":
        world.crash()


@settings(max_examples=400)
@given(seed=st.integers(0, 2**32), sizes=capacities(), depth=st.integers(1, 2))
def test_memory_adds_up_and_every_request_ends_once(seed, sizes, depth):
    with patch.object(lora_state, "MAX_COPIES", 2):
        check_a_random_run(seed, sizes, depth)


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32), sizes=capacities_by_layer_kind(), depth=st.integers(1, 2))
def test_that_holds_for_windows_and_recurrent_states_too(seed, sizes, depth):
    with patch.object(snapshots, "SPACING", 3), patch.object(prefix_cache, "LANDMARK_MARGIN", 1):
        check_a_random_run(seed, sizes, depth)


def check_a_random_run(seed, sizes, depth):
    rng = random.Random(seed)
    world = Simulation(sizes, depth, rng)
    adapters = [adapter(number, pages=rng.randint(1, sizes.adapter_pages)) for number in range(1, 6)]
    for _ in range(80):
        do_something_random(rng, world, adapters)
        world.step()
    world.finish()

    world.planner.plan()  # It releases the image features of requests that ended since the last plan.
    memory = world.planner.memory
    assert memory.pages.available == sizes.kv_pages
    assert memory.states.available == sizes.states
    assert memory.features.pages.available == sizes.feature_pages
    assert not memory.lora.in_use()
    for request, output in world.output.items():
        assert world.ends[request] == 1
        if request.progress.end in (End.CANCELLED, End.NO_ROOM):
            assert output == output_alone(request)[: len(output)]
            continue
        assert output == output_alone(request)
        if request.score_prompt:
            assert world.scored[request] == list(range(request.prompt_length - 1))
        else:
            assert world.scored[request] == []


@pytest.mark.parametrize("background_copies", [False, True])
def test_a_cold_adapter_is_not_starved_and_others_pass_it_meanwhile(background_copies):
    world = Simulation(capacity(adapter_pages=2, background_copies=background_copies))
    hot_adapters = [adapter(1, pages=1), adapter(2, pages=1)]
    for hot in hot_adapters:
        world.add(Request([1], 10, Sampling(), hot))
    world.step()

    cold = world.add(Request([1], 1, Sampling(), adapter(3, pages=1)))
    base = world.add(Request([1], 1, Sampling()))
    for step in range(16):
        while world.executor.copies:
            world.end_copy()
        world.add(Request([1], 5, Sampling(), hot_adapters[step % 2]))
        world.step()
        if step == 3:
            assert base.progress.end is End.LENGTH
            assert cold.progress.end is None
    assert cold.progress.end is End.LENGTH


def test_an_adapter_in_the_middle_of_a_chunked_prefill_is_not_evicted():
    world = Simulation(capacity(max_batch_tokens=3, adapter_pages=1))
    first = world.add(Request([1] * 31, 2, Sampling(), adapter(1, pages=1)))
    second = world.add(Request([2] * 31, 2, Sampling(), adapter(2, pages=1)))
    world.finish()
    assert world.output[first] == output_alone(first)
    assert world.output[second] == output_alone(second)


def test_the_newest_request_is_preempted_and_loses_no_token():
    world = Simulation(capacity(kv_pages=8, max_context=32))
    requests = [world.add(Request([token], 30, Sampling())) for token in (1, 2, 3)]
    world.finish()
    assert world.planner.events["preemptions"] > 0
    for request in requests:
        assert world.output[request] == output_alone(request)


def test_an_output_gathers_tokens_until_it_is_sealed():
    world = Simulation(capacity())
    request = world.add(Request([1], 30, Sampling(), may_cruise=True))

    def step():
        return world.planner.apply(world.executor.run(world.planner.plan().plan))

    [first] = step()
    assert step() == []
    request.seal_output()
    [second] = step()
    assert [first.tokens, second.tokens] == [output_alone(request)[:2], output_alone(request)[2:3]]


def test_a_cruise_does_not_put_off_the_end_of_a_quarantine():
    world = Simulation(capacity(), depth=1)
    request = world.add(Request([1], 30, Sampling(), may_cruise=True))
    for _ in range(isolation.QUARANTINE_AFTER):
        world.planner.plan()
        world.crash()
    for _ in range(isolation.CLEAR_AFTER):
        assert isolation.is_quarantined(request)
        world.step()
    assert not isolation.is_quarantined(request)


def test_prefixes_are_shared_within_an_adapter_only():
    world = Simulation(capacity())
    adapters = [None, adapter(1, pages=1), adapter(2, pages=1)]
    requests = [world.add(Request([5] * 13, 1, Sampling(), which)) for which in adapters * 2]
    world.finish()
    assert [request.progress.cached_tokens for request in requests] == [0, 0, 0, 12, 12, 12]
