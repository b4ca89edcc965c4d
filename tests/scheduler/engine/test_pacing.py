"""When streams get their messages, counted in the real engine on a clock that only the test moves."""

import asyncio
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from lorakeet.common.config import SchedulerConfig
from lorakeet.link.plan import Capacity, Result, Sampling
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine import pacing
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.services.responses import Responder
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.scheduler.engine import test_masks
from tests.scheduler.engine.test_masks import in_an_event_loop, pass_turns
from tests.support import tiny

VOCABULARY = Vocabulary(tiny.make_tokenizer().backend_tokenizer)
TEXT = "".join(f"{number:02}," for number in range(20))
TOKENS = VOCABULARY.encode(TEXT, special=False)  # one for each character
CAPACITY = Capacity(
    rows=300,
    max_context=128,
    max_batch_tokens=512,
    kv_pages=2400,
    kv_page_tokens=16,
    adapter_slots=1,
    adapter_pages=1,
    adapter_page_bytes=1,
)
SETTLED = 4  # steps, after which a load has used up the free burst


class Message(NamedTuple):
    step: int  # after which it came, counted from 0
    text: str


class World:
    """Every request recites the text."""

    def __init__(self, monkeypatch, step_seconds, delay_of_odd_steps=0):
        self.step = -1
        self._step_seconds = step_seconds
        self._delay_of_odd_steps = delay_of_odd_steps
        monkeypatch.setattr(pacing, "time", self)
        monkeypatch.setattr(pacing, "QUIET_SECONDS", 3600)
        self.engine = Engine(None, SchedulerConfig(model="", state_dir=Path()), Stats())
        self._plans = []
        self._replica = self.engine.attach([pb.ExecutorInfo(device="cuda:0")], CAPACITY, self._plans.append, None)
        self.readers = []

    def monotonic(self):
        return self.step * self._step_seconds + self.step % 2 * self._delay_of_odd_steps

    def call(self, max_tokens=None, stop=()):
        """Returns the list to which the call's messages will be added."""
        request = Request([1], max_tokens or len(TOKENS), Sampling())
        responder = Responder(pb.GenerateRequest(stopping={"stop": stop}), request, VOCABULARY, digests=())
        stream = Stream(lease=None, attachment=None, lookout=responder.lookout)
        self.engine.submit(request, stream)
        messages = []
        self.readers.append(asyncio.create_task(self._read(request, stream, responder, messages)))
        return messages

    async def run(self, steps=None):
        await pass_turns(2)
        for _ in range(steps or len(TOKENS)):
            plan = self._plans.pop(0)
            tokens = [[TOKENS[chunk.start]] for chunk in plan.chunks]
            self.step += 1
            self.engine.receive(self._replica, Result(plan.epoch, plan.step, tokens, scores={}))
            await pass_turns(2)

    async def _read(self, request, stream, responder, messages):
        while not responder.finished:
            for response in responder.messages(await stream.take()):
                messages.append(Message(self.step, response.text))
        self.engine.cancel(request)


def longest_gap(messages):
    return max(later.step - earlier.step for earlier, later in pairwise(messages))


def text_of(messages):
    return "".join(message.text for message in messages)


@pytest.mark.parametrize(("streams", "step_seconds"), [(1, 0.0003), (30, 0.008), (256, 0.07)])
@in_an_event_loop
async def test_below_the_free_rate_each_token_is_sent_at_once(monkeypatch, streams, step_seconds):
    world = World(monkeypatch, step_seconds)
    calls = [world.call() for _ in range(streams)]
    await world.run()
    assert calls == [list(enumerate(TEXT))] * streams


@pytest.mark.parametrize("step_seconds", [0.008, 0.014], ids=["keeping up", "behind"])
@in_an_event_loop
async def test_under_load_each_step_gives_a_quarter_of_the_streams_a_turn(monkeypatch, step_seconds):
    world = World(monkeypatch, step_seconds)
    calls = [world.call() for _ in range(256)]
    await world.run()
    for messages in calls:
        assert text_of(messages) == TEXT
        assert longest_gap(messages) == 4
    by_step = Counter(message.step for messages in calls for message in messages)
    assert {by_step[step] for step in range(SETTLED, len(TOKENS) - 1)} == {64}


@in_an_event_loop
async def test_uneven_steps_do_not_lengthen_a_round(monkeypatch):
    world = World(monkeypatch, 0.008, delay_of_odd_steps=0.003)
    calls = [world.call() for _ in range(256)]
    await world.run()
    for messages in calls:
        assert longest_gap(messages) == 4


@in_an_event_loop
async def test_quick_steps_make_longer_messages_and_not_more_of_them(monkeypatch):
    world = World(monkeypatch, 0.002)
    calls = [world.call() for _ in range(256)]
    await world.run()
    for messages in calls:
        earlier, later = messages[-3:-1]
        assert later.step - earlier.step in (13, 14)  # 28 ms


@in_an_event_loop
async def test_first_and_last_messages_wait_for_no_turn(monkeypatch):
    world = World(monkeypatch, 0.008)
    for _ in range(256):
        world.call()
    await world.run(10)
    by_length = {length: world.call(max_tokens=length) for length in range(10, 18)}
    by_stop = {stop: world.call(stop=[stop]) for stop in ("03", "3,", ",04", "04,0", "5", "05,06")}
    await world.run(30)

    first_step = 12  # Two plans were pending when they came.
    for length, messages in by_length.items():
        assert len(messages) < length
        assert (messages[0].step, messages[-1].step) == (first_step, first_step + length - 1)
        assert text_of(messages) == TEXT[:length]
    for stop, messages in by_stop.items():
        assert messages[-1].step == first_step + TEXT.index(stop) + len(stop) - 1
        assert text_of(messages) == TEXT[: TEXT.index(stop)]


@in_an_event_loop
async def test_tokens_do_not_wait_for_a_step_that_is_late(monkeypatch):
    world = World(monkeypatch, 0.008)
    calls = [world.call() for _ in range(256)]
    await world.run(9)
    assert {text_of(messages) for messages in calls} == {TEXT[:length] for length in (6, 7, 8, 9)}

    monkeypatch.setattr(pacing, "QUIET_SECONDS", 0)
    await world.run(1)
    for _ in range(3):
        world.step += 1  # Only the clock moves.
        await pass_turns(4)
    assert {text_of(messages) for messages in calls} == {TEXT[:10]}


@pytest.mark.parametrize("turns_before_the_crash", [5, 9, 20])
@in_an_event_loop
async def test_waiting_tokens_outlast_preemptions_and_a_crash(monkeypatch, turns_before_the_crash):
    monkeypatch.setattr(pacing, "FREE_BURST", 0)
    world = test_masks.World(kv_pages=24)
    requests = [world.submit() for _ in range(8)]
    await pass_turns(turns_before_the_crash)
    assert all(0 < request.generated < request.max_tokens for request in requests)
    world.crash()
    await world.assert_all_are_right()
    assert world.engine.replicas[0].planner.events["preemptions"] > 0


@in_an_event_loop
async def test_a_failure_comes_at_once_and_after_the_waiting_tokens(monkeypatch):
    world = World(monkeypatch, 0.008)
    calls = [world.call() for _ in range(256)]
    await world.run(10)
    world.engine.fail_all("stopping")
    failures = await asyncio.gather(*world.readers, return_exceptions=True)
    assert {str(failure) for failure in failures} == {"stopping"}
    assert {text_of(messages) for messages in calls} == {TEXT[:10]}
