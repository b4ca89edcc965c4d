"""Tenants' shares, and the isolation of a request that crashes executors, on the fake executor."""

from collections import Counter

import pytest

from lorakeet.link.plan import Sampling
from lorakeet.scheduler.policy.request import End, Request
from tests.scheduler.policy.fake_executor import adapter, output_alone
from tests.scheduler.policy.simulation import Simulation, capacity


def make_request(tenant, prompt_length, max_tokens, first_token=0, **fields):
    """Requests with different first tokens share no pages."""
    prompt = [first_token] + [1] * (prompt_length - 1)
    return Request(prompt, max_tokens, Sampling(), tenant=tenant, **fields)


def run_steps(world, count):
    for _ in range(count):
        world.step()


@pytest.mark.parametrize(
    ("limits", "prompt_length", "max_tokens"),
    [
        ({"rows": 40, "kv_pages": 2000}, 30, 4),
        ({"rows": 16, "kv_pages": 2000}, 2, 60),
        ({"rows": 40, "kv_pages": 160}, 20, 20),
    ],
    ids=["budget", "rows", "pages"],
)
def test_busy_tenants_get_tokens_by_their_weights(limits, prompt_length, max_tokens):
    world = Simulation(capacity(**limits))
    for index in range(600):
        world.add(make_request("light", prompt_length, max_tokens, first_token=index, weight=1))
    run_steps(world, 10)  # The light tenant has everything when the other comes.
    for index in range(600, 1200):
        world.add(make_request("heavy", prompt_length, max_tokens, first_token=index, weight=3))
    for output in world.output.values():
        output.clear()
    run_steps(world, 250)

    tokens = Counter()
    for request, output in world.output.items():
        tokens[request.tenant] += len(output)
    assert set(world.planner.waiting.by_tenant) == {"heavy", "light"}
    assert tokens["heavy"] / tokens["light"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    "limits", [{"rows": 4}, {"kv_pages": 40}, {"adapter_pages": 4}], ids=["rows", "pages", "adapter memory"]
)
def test_a_flood_of_long_requests_takes_everything_and_is_preempted(limits):
    plenty = {"rows": 20, "kv_pages": 2000, "adapter_pages": 20}
    world = Simulation(capacity(**plenty | limits))
    flood = []
    for index in range(30):
        request = make_request("flood", 30, 34, first_token=index, adapter=adapter(1 + index % 8, pages=1))
        flood.append(world.add(request))
    run_steps(world, 6)
    assert 4 <= len(world.planner.running) < 20

    quiet = world.add(make_request("quiet", 20, 1, adapter=adapter(20, pages=1)))
    run_steps(world, 7)
    assert quiet.progress.end is End.LENGTH
    world.finish()
    for request in flood:
        assert world.output[request] == output_alone(request)


def test_a_request_that_crashes_executors_fails_alone():
    world = Simulation(capacity())
    innocent = [world.add(make_request(tenant, 5, 40)) for tenant in "ab"]
    poison = world.add(make_request("a", 7, 40, first_token=9))

    def is_fatal(request, chunk):
        return request is poison and chunk.start + chunk.count > 9

    crashes = 0
    while poison.progress.end is None:
        pending = world.planner.plan()
        if any(map(is_fatal, pending.requests, pending.chunks)):
            world.crash()
            crashes += 1
        else:
            world.run(pending)
            world.apply()
    world.finish()
    assert poison.progress.end is End.CANCELLED
    assert crashes == 4
    for request in innocent:
        assert world.output[request] == output_alone(request)
