"""What windows and recurrent states cost in memory, and which prefixes they can still share."""

from dataclasses import replace

import pytest

from lorakeet.link.plan import Pooling, Sampling
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.policy.snapshots import SPACING
from tests.scheduler.policy.fake_executor import PAGE, adapter, output_alone
from tests.scheduler.policy.simulation import Simulation, capacity

WINDOW = 10
ROOMY = capacity(max_context=420, max_batch_tokens=32, kv_pages=2000)
WINDOWED = replace(ROOMY, window_groups=3, window=WINDOW)
ONLY_WINDOWED = replace(ROOMY, full_groups=0, window_groups=1, window=WINDOW)
RECURRENT = replace(ROOMY, states=12, recurrent=True)
KINDS = {"windowed": WINDOWED, "only windowed": ONLY_WINDOWED, "recurrent": RECURRENT}


def tight(sizes, spare_pages=0):
    return replace(sizes, kv_pages=sizes.least_pages(sizes.max_context) + spare_pages)


def text(length, topic=0):
    return [topic + place % 7 for place in range(length)]


def serve(world, prompt, max_tokens=3, **options):
    """Runs a request to its end, and returns how many of its tokens were cached."""
    request = world.add(Request(prompt, max_tokens, Sampling(), **options))
    world.finish()
    assert world.output[request] == output_alone(request)
    return request.progress.cached_tokens


def test_a_long_prompt_holds_window_pages_for_only_a_window_and_a_step():
    world = Simulation(WINDOWED)
    request = world.add(Request(text(400), 20, Sampling()))
    held = []
    while not request.progress.end:
        world.step()
        held.append(world.planner.memory.pages.in_use)
    full_pages = 420 // PAGE
    assert max(held) <= full_pages + 3 * ((WINDOW + 32) // PAGE + 2)
    assert held[-2] <= full_pages + 3 * (WINDOW // PAGE + 2)
    assert world.output[request] == output_alone(request)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_larger_than_the_memory_is_cut_and_a_repeat_and_a_next_turn_hit(kind):
    world = Simulation(tight(replace(KINDS[kind], max_batch_tokens=4096)))
    prompt = text(390)
    assert serve(world, prompt) == 0
    assert serve(world, prompt) == 388
    reply = list(world.output.values())[-1]
    assert serve(world, prompt + reply + text(9, topic=3)) >= 388
    assert not world.planner.events["preemptions"]


def test_the_pages_that_a_long_prompt_passes_do_not_evict_another_chat():
    world = Simulation(tight(WINDOWED, spare_pages=130))
    chat = text(41, topic=1)
    serve(world, chat)
    serve(world, text(400))
    assert serve(world, chat) == 40


def test_a_new_question_about_a_long_document_finds_its_window():
    world = Simulation(tight(WINDOWED, spare_pages=70))
    document = text(360)
    serve(world, document + text(40, topic=1))
    assert serve(world, document + text(40, topic=2)) == 360


@pytest.mark.parametrize("sizes", [tight(WINDOWED, spare_pages=130), RECURRENT], ids=["windowed", "recurrent"])
def test_a_system_prompt_hits_once_two_requests_have_parted_after_it(sizes):
    world = Simulation(sizes)
    system = text(42)
    cached = [serve(world, system + text(300, topic)) for topic in range(1, 5)]
    assert cached[2:] == [40, 40]


def test_prompts_that_share_their_windows_get_by_although_releasing_frees_nothing():
    world = Simulation(tight(replace(WINDOWED, max_context=80, max_batch_tokens=8), spare_pages=12))
    system = text(32)
    first = world.add(Request([*system, 1], 40, Sampling()))
    while not first.generated:
        world.step()
    requests = [world.add(Request(system + text(40, topic), 8, Sampling())) for topic in (2, 3, 4)]
    world.finish()
    assert requests[0].progress.cached_tokens == 32
    for request in (first, *requests):
        assert world.output[request] == output_alone(request)


def test_a_long_prompt_leaves_snapshots_along_the_way_but_evicts_few():
    world = Simulation(replace(RECURRENT, rows=2, states=4))
    chat = text(21, topic=1)
    serve(world, chat)
    serve(world, text(400))
    assert serve(world, chat) == 20

    world = Simulation(RECURRENT)
    serve(world, text(400))
    assert 300 - SPACING * PAGE <= serve(world, text(300) + text(9, topic=1)) <= 300


def test_a_budget_of_less_than_a_page_still_takes_snapshots():
    world = Simulation(replace(RECURRENT, max_batch_tokens=PAGE - 1))
    assert [serve(world, text(90)) for _ in range(2)] == [0, 88]


def test_a_restart_shares_pages_only_with_long_sequences_and_is_no_preemption():
    world = Simulation(replace(ROOMY, restart_length=16))
    assert serve(world, text(13), max_tokens=9) == 0
    assert serve(world, text(16), max_tokens=1) == 12
    assert serve(world, text(13) + text(9, topic=1)) == 12
    assert not world.planner.events["preemptions"]


def test_a_single_state_serves_requests_in_turn():
    world = Simulation(replace(RECURRENT, rows=1, states=1))
    requests = [world.add(Request(text(30), 5, Sampling())) for _ in range(3)]
    world.finish()
    for request in requests:
        assert world.output[request] == output_alone(request)


@pytest.mark.parametrize("kind", KINDS)
def test_only_requests_that_may_share_a_prefix_do(kind):
    world = Simulation(KINDS[kind])
    prompt = text(30)
    assert serve(world, prompt, adapter=adapter(1, pages=1), adapter_from=18) == 0
    assert serve(world, prompt, adapter=adapter(2, pages=1), adapter_from=18) == 16
    assert serve(world, prompt, adapter=adapter(2, pages=1)) == 0
    assert serve(world, prompt) == 16
    assert serve(world, prompt, salt=b"other") == 0
    assert serve(world, prompt, score_prompt=True) == 0
    assert serve(world, prompt, max_tokens=0, pooling=Pooling.MEAN) == 0
    assert serve(world, prompt) == 28
