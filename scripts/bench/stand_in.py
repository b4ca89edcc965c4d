"""An executor without a model. It speaks the real protocol, takes an assumed time for a step, and recites a text."""

import os
import queue
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from lorakeet.common.config import ExecutorConfig
from lorakeet.executor.process.link import Link
from lorakeet.link import wire
from lorakeet.link.chunks import PackedChunks, split_by_chunk
from lorakeet.link.plan import Capacity, Plan, Result
from lorakeet.protos import executor_pb2 as pb

ROW_DISTANCE = 997  # tokens between the places in the text at which neighbouring rows start


class StandIn:
    """Takes a plan while the last one is still running, as a GPU does, and runs it as soon as that one ends."""

    def __init__(self, address: str, text: Sequence[int], step_seconds: float) -> None:
        self._link = Link(ExecutorConfig(scheduler=address))
        self._text = np.array(text)
        self._step_seconds = step_seconds
        self._running: queue.SimpleQueue[tuple[float, pb.Result]] = queue.SimpleQueue()  # each with when it ends

    def join(self, identity: Mapping[str, str], capacity: Capacity) -> None:
        settings = self._link.wait_for_settings()
        join = pb.Join(run=settings.run, identity=identity, host="stand-in", pid=os.getpid(), shares_memory=True)
        self._link.attach(join, on_serving=lambda: None, on_close=_exit)
        self._link.receive_assignment()
        self._link.send(pb.AttachRequest(capacity=wire.encode_capacity(capacity, device="cuda:0", kernels="no")))

    def run(self) -> NoReturn:
        threading.Thread(target=self._send_results, daemon=True).start()
        free_at = 0.0
        while True:
            plan = self._link.receive_plan().plan
            free_at = max(free_at, time.monotonic()) + self._step_seconds
            self._running.put((free_at, wire.encode_result(self._answer(plan))))

    def _answer(self, plan: Plan) -> Result:
        chunks = PackedChunks.of(plan.chunks).columns
        places = (chunks.rows * ROW_DISTANCE + chunks.starts + chunks.counts) % len(self._text)
        sampled = self._text[places].repeat(chunks.samples)
        tokens = split_by_chunk(sampled.tolist(), chunks.samples.tolist())
        return Result(plan.epoch, plan.step, tokens, scores={}, busy_seconds=self._step_seconds)

    def _send_results(self) -> None:
        while True:
            ends_at, result = self._running.get()
            time.sleep(max(0, ends_at - time.monotonic()))
            self._link.send(pb.AttachRequest(result=result))


def run_stand_in(
    address: str, identity: Mapping[str, str], capacity: Capacity, text: Sequence[int], step_seconds: float
) -> NoReturn:
    """Is a process's whole work. The process ends when the scheduler at `address` closes the link."""
    stand_in = StandIn(address, text, step_seconds)
    stand_in.join(identity, capacity)
    stand_in.run()


def _exit(refusal: str) -> NoReturn:
    if refusal:
        print(refusal, file=sys.stderr)
    os._exit(1 if refusal else 0)
