"""The steps in which a constrained request gets a token, counted in the real engine with fake executors."""

import asyncio
import random
from collections import defaultdict
from contextlib import ExitStack
from functools import wraps
from pathlib import Path

import pytest

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import InvalidArgumentError
from lorakeet.link.plan import Sampling
from lorakeet.protos.inference_pb2 import ExecutorInfo
from lorakeet.scheduler.engine import engine
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.policy.request import End, Request
from tests.scheduler.policy.fake_executor import FakeExecutor, mask_after, output_alone
from tests.scheduler.policy.simulation import capacity

TOKENS = 30
EVERY_STEP = list(range(TOKENS))
LATE_TURNS = 4 * engine.MASK_WAIT_TICKS


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """A tick of the wait for masks is one turn of the event loop, so every run is the same."""
    monkeypatch.setattr(engine, "TICK_SECONDS", 0)


def in_an_event_loop(test):
    """Runs a test, and fails it if it hangs, or if a task or a callback raises."""

    async def run(**arguments):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        try:
            await asyncio.wait_for(test(**arguments), 30)
        finally:
            assert errors == []

    return wraps(test)(lambda **arguments: asyncio.run(run(**arguments)))


async def pass_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


class Guide:
    """Gives each mask in the event loop's next turn. After a number of tokens in `at`, it first awaits `action`."""

    def __init__(self, at=(), action=None):
        self._at = at
        self._action = action

    def start(self, request):
        request.guidance.is_masked = True
        request.guidance.mask = mask_after(request.progress.tokens)

    def update(self, request, output, draft_budget):
        self._task = asyncio.create_task(self._set_mask(request, output))
        return self._task

    async def _set_mask(self, request, output):
        if request.generated in self._at:
            await self._action(output)
        if not output.end:
            request.guidance.mask = mask_after(request.progress.tokens)


class World:
    def __init__(self, depth=2, replicas=1, step_seconds=0.0, **sizes):
        self.stats = Stats()
        config = SchedulerConfig(model="", state_dir=Path(), plans_in_flight=depth)
        self.engine = engine.Engine(None, config, self.stats)
        self.steps = defaultdict(list)  # by request: those that gave it a token
        self.overlapped_steps = 0  # that were planned before the last one's result came
        self.late_draws = 0
        self._capacity = capacity(**sizes)
        self._step_seconds = step_seconds
        self._streams = {}
        self._executors = {}
        for _ in range(replicas):
            self._attach()

    def submit(self, guide=None):
        request = Request([len(self._streams)], TOKENS, Sampling())
        self._streams[request] = Stream(lease=None, attachment=None, guide=guide)
        self.engine.submit(request, self._streams[request])
        return request

    def cancel(self, request):
        self.engine.cancel(request)
        del self._streams[request]

    async def tokens_of(self, request):
        tokens = []
        while True:
            for output in await self._streams[request].take():
                tokens += output.tokens
                if output.end:
                    return tokens

    async def assert_all_are_right(self):
        for request in self._streams:
            assert await self.tokens_of(request) == output_alone(request)

    def crash(self):
        replica = self.engine.replicas[0]
        self._executors.pop(replica).cancel()
        self.engine.detach(replica)
        self._attach()

    def _attach(self):
        inbox = asyncio.Queue()
        replica = self.engine.attach([ExecutorInfo(device="cpu")], self._capacity, inbox.put_nowait, lambda: None)
        self._executors[replica] = asyncio.create_task(self._run_plans(replica, inbox))

    async def _run_plans(self, replica, inbox):
        executor = FakeExecutor(self._capacity)
        while True:
            plan = await inbox.get()
            masks = await inbox.get() if plan.masked_rows else None
            result = executor.run(plan, masks)
            result.busy_seconds = self._step_seconds
            await asyncio.sleep(0)
            self._count(replica.planner.pending_plans)
            self.engine.receive(replica, result)

    def _count(self, pending_plans):
        oldest = pending_plans[0]
        self.overlapped_steps += len(pending_plans) > 1
        self.late_draws += len(oldest.plan.late_draws)
        for request, samples in zip(oldest.requests, oldest.samples, strict=True):
            if samples:
                self.steps[request].append(oldest.plan.step)


@pytest.mark.parametrize("constrained", [1, 5])
@pytest.mark.parametrize(
    ("options", "overlaps"),
    [({}, True), ({"depth": 1}, False), ({"step_seconds": 1}, False)],
    ids=["overlapped", "one plan at a time", "slow steps"],
)
@in_an_event_loop
async def test_a_constrained_row_is_in_as_many_steps_as_a_free_one(constrained, options, overlaps):
    world = World(**options)
    requests = [world.submit(Guide()) for _ in range(constrained)] + [world.submit()]
    await world.assert_all_are_right()
    assert [world.steps[request] for request in requests] == [EVERY_STEP] * len(requests)
    assert (world.overlapped_steps == TOKENS - 1) == overlaps


@in_an_event_loop
async def test_that_holds_in_a_pipeline():
    world = World(stages=2)
    requests = [world.submit(Guide() if index < 3 else None) for index in range(6)]
    await world.assert_all_are_right()
    last_steps = [world.steps[request][-1] for request in requests]
    assert max(last_steps) - min(last_steps) <= 1


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("stages", [1, 2])
@in_an_event_loop
async def test_a_late_mask_costs_the_others_no_step(stages, crashes):
    world = World(stages=stages)
    mask_is_done = asyncio.Event()
    late = world.submit(Guide([5], lambda _: mask_is_done.wait()))
    others = [world.submit(Guide()), world.submit()]
    for other in others:
        assert await world.tokens_of(other) == output_alone(other)
        assert stages > 1 or world.steps[other] == EVERY_STEP
    assert late.generated == 5
    if crashes:
        world.crash()
    mask_is_done.set()
    assert await world.tokens_of(late) == output_alone(late)


@in_an_event_loop
async def test_a_crash_while_a_step_waits_for_its_masks():
    async def crash(_):
        world.crash()
        await pass_turns(LATE_TURNS)  # The lost replica's wait would have run out by now.

    world = World()
    world.submit(Guide([5], crash))
    world.submit()
    await world.assert_all_are_right()


@in_an_event_loop
async def test_a_final_mask_ends_a_request_that_is_in_the_next_plan():
    async def finish(output):
        output.end = End.STOP

    world = World()
    request = world.submit(Guide([5], finish))
    free = world.submit()
    assert await world.tokens_of(request) == output_alone(request)[:5]
    await world.tokens_of(free)
    assert request.generated == 5
    assert world.steps[free] == EVERY_STEP


@in_an_event_loop
async def test_a_mask_that_fails_ends_only_its_request():
    async def refuse(_):
        raise InvalidArgumentError("too complex")

    world = World()
    request = world.submit(Guide([5], refuse))
    free = world.submit()
    with pytest.raises(InvalidArgumentError, match="too complex"):
        await world.tokens_of(request)
    assert await world.tokens_of(free) == output_alone(free)
    assert world.steps[free] == EVERY_STEP


@in_an_event_loop
async def test_a_step_gets_its_masks_while_plans_are_held():
    async def hold(_):
        held.enter_context(world.engine.hold_plans())

    world = World()
    with ExitStack() as held:
        request = world.submit(Guide([5], hold))
        await pass_turns(200)
        assert request.generated == 6
    await world.assert_all_are_right()


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("replicas", [1, 2])
@in_an_event_loop
async def test_no_token_changes_among_late_masks_cancellations_preemptions_and_crashes(replicas, stages):
    rng = random.Random(0)
    world = World(replicas=replicas, stages=stages, kv_pages=20)

    def uneven_guide():
        return Guide(rng.sample(range(TOKENS), 10), lambda _: pass_turns(rng.randrange(LATE_TURNS)))

    for _ in range(8):
        requests = [world.submit(uneven_guide() if index % 3 else None) for index in range(7)]
        await pass_turns(rng.randrange(150))
        world.cancel(requests.pop(rng.randrange(len(requests))))
        await pass_turns(rng.randrange(150))
        world.crash()
        for request in requests:
            assert await world.tokens_of(request) == output_alone(request)

    await pass_turns(LATE_TURNS)
    assert all(replica.is_idle for replica in world.engine.replicas)
    assert world.late_draws
    assert world.stats.events["preemptions"]
    assert world.stats.events["replays"]
