"""What the planner does while adapters are copied in the background."""

from lorakeet.link.plan import Sampling
from lorakeet.scheduler.policy import isolation
from lorakeet.scheduler.policy.lora_state import MAX_COPIES
from lorakeet.scheduler.policy.request import End, Request
from tests.scheduler.policy.fake_executor import adapter, output_alone
from tests.scheduler.policy.simulation import Simulation, capacity


def copying_world(**changes):
    return Simulation(capacity(background_copies=True, **changes))


def add(world, number=None, prompt=(1, 2, 3), max_tokens=2, tenant=""):
    its_adapter = adapter(number, pages=1) if number else None
    return world.add(Request(prompt, max_tokens, Sampling(), its_adapter, tenant=tenant))


def run(world, steps=8):
    for _ in range(steps):
        world.step()


def test_others_run_and_start_during_a_copy_and_its_request_is_in_the_next_plan():
    world = copying_world()
    running = add(world, max_tokens=5)
    world.step()
    cold = add(world, 1)
    later = add(world)
    run(world)
    assert running.progress.end is later.progress.end is End.LENGTH
    assert world.output[cold] == []
    assert world.planner.plan() is None

    world.end_copy()
    assert world.planner.plan().requests == [cold]


def test_requests_that_waited_for_one_copy_share_their_prefix():
    world = copying_world()
    requests = [add(world, 1, prompt=[5] * 13) for _ in range(3)]
    run(world)
    world.finish()
    assert [request.progress.cached_tokens for request in requests] == [0, 12, 12]
    assert world.planner.events["adapter_loads"] == 1


def test_an_adapter_is_used_before_another_can_evict_it():
    world = copying_world(adapter_pages=1)
    for number in (1, 2, 3):
        add(world, number, tenant=str(number))
    world.finish()
    assert world.planner.events["adapter_loads"] == 3


def test_a_cancelled_requests_copy_keeps_its_pages_until_it_ends():
    world = copying_world(adapter_pages=1)
    cancelled = add(world, 1)
    world.step()
    world.cancel(cancelled)
    other = add(world, 2)
    run(world)
    assert len(world.executor.copies) == 1
    world.finish()
    assert world.output[other] == output_alone(other)


def test_a_failed_copy_ends_its_request_and_the_next_one_tries_again():
    world = copying_world(adapter_pages=1)
    unlucky = add(world, 1)
    second = add(world, 1)
    world.step()
    world.end_copy(fails=True)
    world.finish()
    assert (world.ends[unlucky], world.output[unlucky]) == (1, [])
    assert world.output[second] == output_alone(second)


def test_one_tenants_many_cold_adapters_do_not_all_queue_ahead_of_anothers():
    world = copying_world(rows=64, adapter_slots=64, adapter_pages=64)
    for number in range(1, 41):
        add(world, number, max_tokens=20, tenant="many")
    run(world)
    assert len(world.executor.copies) == MAX_COPIES

    lone = add(world, 41, tenant="one")
    for _ in range(MAX_COPIES + 2):
        world.end_copy()
        run(world, steps=2)
    assert lone.progress.end is End.LENGTH


def test_a_pinned_adapter_is_ready_only_once_its_copy_has_ended():
    world = copying_world()
    lora = world.planner.memory.lora
    pinned = adapter(1, pages=1)
    lora.pin(pinned)
    run(world)
    assert not lora.is_ready(pinned.digest)
    world.end_copy()
    assert lora.is_ready(pinned.digest)


def test_bidirectional_prompts_stay_whole_after_their_copies():
    world = copying_world(bidirectional=True, max_batch_tokens=8)
    for number in (1, 2):
        add(world, number, prompt=[1] * 20, max_tokens=0)
    run(world)
    world.end_copy()
    world.end_copy()
    for _ in range(2):
        assert [chunk.count for chunk in world.planner.plan().plan.chunks] == [20]


def test_a_request_whose_copy_keeps_killing_executors_fails_alone():
    world = copying_world()
    innocent = add(world, max_tokens=30)
    deadly = add(world, 1)
    for _ in range(isolation.QUARANTINE_AFTER + isolation.FAIL_AFTER):
        assert deadly.progress.end is None
        run(world, steps=4)
        assert world.executor.copies
        world.crash()
    assert deadly.progress.end is End.CANCELLED
    world.finish()
    assert world.output[innocent] == output_alone(innocent)
