"""Runs plans, and measures how long the device worked on each and how long it waited."""

import time
from collections.abc import Callable
from functools import partial

import torch

from lorakeet.executor.step.outputs import Outcome, ReceiveMasks
from lorakeet.executor.step.runner import Runner
from lorakeet.link.plan import Masks, Plan, Result
from lorakeet.link.shared_memory import Memory

MakeResult = Callable[[], Result]
MILLISECONDS = 1000  # in a second


class HostTimer:
    """For a CPU, whose step has ended when the runner returns."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._previous_end = time.perf_counter()

    def execute(self, plan: Plan, memory: Memory, receive_masks: ReceiveMasks) -> MakeResult:
        start = time.perf_counter()
        outcome = self._runner.execute(plan, memory, receive_masks)
        end = time.perf_counter()
        before = start - self._previous_end
        self._previous_end = end
        return partial(_timed_result, outcome, before, end - start, outcome.mask_wait_seconds)


class DeviceTimer:
    """For a GPU, which runs behind the host. Events in the steps' stream take the time when the GPU gets to them."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._previous_end = _mark()

    def execute(self, plan: Plan, memory: Memory, receive_masks: ReceiveMasks) -> MakeResult:
        """Only the function that it returns waits for the device."""
        pauses: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

        def receive_masks_between_marks() -> Masks:
            # The marks fall together if the masks come while the forward pass still runs.
            paused = _mark()
            masks = receive_masks()
            pauses.append((paused, _mark()))
            return masks

        previous_end = self._previous_end
        start = _mark()
        outcome = self._runner.execute(plan, memory, receive_masks_between_marks)
        end = _mark()
        outcome.done = end  # So the one wait for the result is also the wait for every mark.
        self._previous_end = end

        def make_result() -> Result:
            result = outcome.result()
            mask_wait = sum(_seconds_between(paused, resumed) for paused, resumed in pauses)
            _set_times(result, _seconds_between(previous_end, start), _seconds_between(start, end), mask_wait)
            return result

        return make_result


def _timed_result(outcome: Outcome, before: float, during: float, mask_wait: float) -> Result:
    result = outcome.result()
    _set_times(result, before, during, mask_wait)
    return result


def _set_times(result: Result, before: float, during: float, mask_wait: float) -> None:
    result.idle_seconds = before + mask_wait
    result.busy_seconds = max(0.0, during - mask_wait)


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds_between(earlier: torch.cuda.Event, later: torch.cuda.Event) -> float:
    milliseconds: float = earlier.elapsed_time(later)
    return milliseconds / MILLISECONDS
