"""Tenants' shares and the isolation of a request that kills executors, on the planner's fake executor."""

from collections import Counter

import pytest

from lorakeet.link.plan import Sampling
from lorakeet.scheduler.policy.request import End, Request
from tests.scheduler.test_planner import Simulation, adapter, alone, capacity


def request(tenant, prompt, output, weight=1, which=None, seed=0):
    return Request([seed, *[1] * (prompt - 1)], output, Sampling(), which, tenant=tenant, weight=weight)


@pytest.mark.parametrize(
    ("limits", "prompt", "output"),
    [
        ({"rows": 40, "kv_pages": 2000}, 30, 4),
        ({"rows": 16, "kv_pages": 2000}, 2, 60),
        ({"rows": 40, "kv_pages": 160}, 20, 20),
    ],
    ids=["budget", "rows", "pages"],
)
def test_busy_tenants_get_tokens_by_their_weights(limits, prompt, output):
    world = Simulation(capacity(**limits))
    for index in range(1200):
        world.add(
            request("heavy", prompt, output, 3, seed=index)
            if index >= 600
            else request("light", prompt, output, seed=index)
        )
        if index == 599:  # The light tenant has everything when the other comes.
            for _ in range(10):
                world.step()
    for tokens_out in world.output.values():
        tokens_out.clear()
    for _ in range(250):
        world.step()
    tokens = Counter()
    for one, tokens_out in world.output.items():
        tokens[one.tenant] += len(tokens_out)
    assert set(world.planner.waiting.lanes) == {"heavy", "light"}
    assert tokens["heavy"] / tokens["light"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    "limits", [{"rows": 4}, {"kv_pages": 40}, {"adapter_pages": 4}], ids=["rows", "pages", "adapter memory"]
)
def test_a_flood_of_long_requests_takes_everything_and_gives_way(limits):
    world = Simulation(capacity(**{"rows": 20, "kv_pages": 2000, "adapter_pages": 20} | limits))
    flood = [world.add(request("flood", 30, 34, which=adapter(1 + index % 8, 1), seed=index)) for index in range(30)]
    for _ in range(6):
        world.step()
    assert 4 <= len(world.planner.running) < 20
    quiet = world.add(request("quiet", 20, 1, which=adapter(20, 1)))
    for _ in range(7):
        world.step()
    assert quiet.end is End.LENGTH
    world.finish()
    assert all(world.output[one] == alone(one) for one in flood)


def test_a_request_that_kills_executors_fails_alone():
    world = Simulation(capacity())
    innocent = [world.add(request(tenant, 5, 40)) for tenant in "ab"]
    poison, crashes = world.add(request("a", 7, 40, seed=9)), 0
    while poison.end is None:
        flight = world.planner.plan()
        if any(one is poison and chunk.start + chunk.count > 9 for chunk, one in flight.work):
            world.crash()
            crashes += 1
        else:
            world.results.append(world.executor.run(flight.plan))
            world.apply()
    world.finish()
    assert (poison.end, crashes) == (End.CANCELLED, 4)
    assert [world.output[one] for one in innocent] == [alone(one) for one in innocent]
