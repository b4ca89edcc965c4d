"""Turns, Workers, Pace and Prompts: one tenant's backlog never stands in front of another's work."""

import asyncio
import threading

import pytest

from lorakeet.scheduler.workers.pace import Pace
from lorakeet.scheduler.workers.pool import Workers
from lorakeet.scheduler.workers.prompts import QUICK_SIZE, THREADS, Prompts
from lorakeet.scheduler.workers.turns import Turns, current_tenant

WAIT = 60  # seconds


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario(), WAIT))


def start(tenant, function, *arguments):
    async def as_tenant():
        current_tenant.set(tenant)
        return await function(*arguments)

    return asyncio.create_task(as_tenant())


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_tenants_alternate_and_each_keeps_its_order():
    async def scenario():
        turns = Turns(places=1, per_tenant=1)
        served = []

        async def work(name):
            async with turns.take():
                served.append(name)

        release = await turns.acquire()
        tasks = [start(name[0], work, name) for name in ("a1", "a2", "a3", "b1", "b2", "c1")]
        await settle()
        release()
        await asyncio.gather(*tasks)
        return served

    assert run(scenario) == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_a_tenant_leaves_places_for_the_others():
    async def scenario():
        turns = Turns(places=3, per_tenant=2)
        tasks = [start(tenant, turns.acquire) for tenant in "aaabc"]
        await settle()
        return [task.done() for task in tasks]

    assert run(scenario) == [True, True, False, True, False]


@pytest.mark.parametrize("place_came_first", [False, True])
def test_a_cancelled_waiter_loses_no_place(place_came_first):
    async def scenario():
        turns = Turns(places=1, per_tenant=1)
        release = await turns.acquire()
        cancelled = start("a", turns.acquire)
        follower = start("b", turns.acquire)
        await settle()
        steps = [release, cancelled.cancel] if place_came_first else [cancelled.cancel, release]
        for step in steps:
            step()
        await follower
        return cancelled.cancelled()

    assert run(scenario)


def test_cancelled_work_keeps_its_thread_and_queued_work_never_starts():
    async def scenario():
        workers = Workers("test", threads=2, per_tenant=1)
        may_end = threading.Event()
        ran = []
        running = start("a", workers.run, lambda: may_end.wait(WAIT))
        queued = start("a", workers.run, lambda: ran.append("cancelled"))
        later = start("a", workers.run, lambda: ran.append("later"))
        await settle()
        running.cancel()
        queued.cancel()
        await start("b", workers.run, lambda: ran.append("other"))
        may_end.set()
        await later
        workers.close()
        return ran

    assert run(scenario) == ["other", "later"]


class Panic(BaseException):
    pass


@pytest.mark.parametrize(("raised", "seen"), [(ValueError, ValueError), (Panic, Panic), (StopIteration, RuntimeError)])
def test_any_failure_reaches_the_caller_and_frees_the_thread(raised, seen):
    def fail():
        raise raised

    async def scenario():
        workers = Workers("test", threads=1, per_tenant=1)
        with pytest.raises(seen):
            await workers.run(fail)
        return await workers.run(lambda: "next")

    assert run(scenario) == "next"


def test_a_pace_gives_each_tenant_its_allowance_in_each_round_and_carries_debts():
    async def scenario():
        rounds = asyncio.Semaphore(0)
        pace = Pace(allowance=2, pause=rounds.acquire)
        done = []

        async def work(name, cost):
            await pace.spend(cost)
            done.append(name)

        costs = {"a1": 1, "a2": 1, "a3": 1, "a4": 1, "a5": 1, "a6": 1, "b1": 5, "b2": 1}
        tasks = {name: start(name[0], work, name, cost) for name, cost in costs.items()}
        await settle()
        tasks["a3"].cancel()
        by_round = []
        for _ in range(3):
            by_round.append(sorted(done))
            done.clear()
            rounds.release()
            await settle()
        return by_round

    assert run(scenario) == [["a1", "a2", "b1"], ["a4", "a5"], ["a6", "b2"]]


def test_many_small_prompts_do_not_add_up_to_one_long_turn_of_the_loop():
    async def scenario():
        prompts = Prompts(max_size=1 << 20)
        done = []
        flood = [start("a", prompts.off_loop, QUICK_SIZE, lambda: done.append("a")) for _ in range(100)]
        await start("b", prompts.off_loop, QUICK_SIZE, lambda: done.append("b"))
        await asyncio.gather(*flood)
        return done

    done = run(scenario)
    assert done.index("b") == 1
    assert len(done) == 101


def test_a_large_prompt_passes_another_tenants_backlog():
    async def scenario():
        prompts = Prompts(max_size=1 << 20)
        may_end = threading.Event()
        flood = [start("a", prompts.off_loop, QUICK_SIZE + 1, lambda: may_end.wait(WAIT)) for _ in range(3 * THREADS)]
        thread = await start("b", prompts.off_loop, QUICK_SIZE + 1, threading.current_thread)
        ended_before = sum(task.done() for task in flood)
        may_end.set()
        await asyncio.gather(*flood)
        prompts.close()
        return thread, ended_before

    thread, ended_before = run(scenario)
    assert thread is not threading.main_thread()
    assert ended_before == 0
