"""A step's busy and idle times are the device's, on a clock that only the test advances."""

from types import SimpleNamespace

import pytest
import torch

from lorakeet.executor.process.timing import DeviceTimer
from lorakeet.executor.step.outputs import Outcome
from lorakeet.link.plan import Masks, Plan
from tests.support.pretend_gpu import streams

FORWARD_SECONDS = 8
SAMPLING_SECONDS = 1


class TimedRunner:
    """Only gives the device work that takes time."""

    def __init__(self):
        self.now = 0

    def pass_time(self, seconds):
        self.now += seconds

    def execute(self, plan, memory, receive_masks):
        stream = torch.cuda.current_stream()
        stream.submit(lambda: self.pass_time(FORWARD_SECONDS))
        receive_masks()
        stream.submit(lambda: self.pass_time(SAMPLING_SECONDS))
        return Outcome(plan, done=stream.record_event())


@pytest.fixture
def runner(gpu, monkeypatch):
    runner = TimedRunner()
    monkeypatch.setattr(streams, "time", SimpleNamespace(perf_counter=lambda: runner.now))
    return runner


def times(make_result):
    result = make_result()
    return result.idle_seconds, result.busy_seconds


def test_steps_that_are_launched_at_once_are_timed_as_they_run_with_one_wait_each(gpu, runner):
    timer = DeviceTimer(runner)
    with gpu.hold(torch.cuda.current_stream()):
        steps = [timer.execute(Plan(0, step), None, lambda: Masks({})) for step in range(2)]
    assert (runner.now, gpu.waits) == (0, [])
    assert [times(step) for step in steps] == [(0, FORWARD_SECONDS + SAMPLING_SECONDS)] * 2
    assert len(gpu.waits) == 2


def test_waits_for_a_plan_and_for_its_masks_are_idle(runner):
    timer = DeviceTimer(runner)
    runner.pass_time(20)
    step = timer.execute(Plan(0, 0), None, receive_masks=lambda: runner.pass_time(300))
    assert times(step) == (320, FORWARD_SECONDS + SAMPLING_SECONDS)
