"""Copies adapters to a GPU beside its steps, on a thread and a stream of their own."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.common.errors import first_line
from lorakeet.executor.model.adapter_pool import AdapterPool, Vacancy
from lorakeet.link.plan import AdapterHandles, Copied, Handle, Install
from lorakeet.link.shared_memory import Memory

log = logging.getLogger(__name__)

# A step's own small uploads may queue behind one buffer's copy, so a buffer is not large.
BUFFER_BYTES = 4 << 20
BUFFERS = 4


class PinnedBuffer(NamedTuple):
    data: Tensor
    copied: torch.cuda.Event  # Once it has passed, the buffer may be filled again.


class Copier:
    """Makes a plan's copies one after another, and reports the end of each.

    Its thread allocates neither device nor pinned memory and touches only its own stream, so it is safe beside the
    capture of a graph.
    """

    def __init__(
        self, pool: AdapterPool, memory_of: Callable[[AdapterHandles], Memory], report: Callable[[Copied], None]
    ) -> None:
        """Its thread calls `memory_of`, which may wait for an adapter's tensors to arrive, and `report`."""
        self._pool = pool
        self._memory_of = memory_of
        self._report = report
        self._stream = torch.cuda.Stream()
        self._buffers = [_pinned_buffer() for _ in range(BUFFERS)]
        self._buffers_in_turn = itertools.cycle(self._buffers)
        self._thread = ThreadPoolExecutor(1, "adapter-copier")

    def start(self, install: Install) -> None:
        """Is called between steps, and returns at once."""
        vacancy = self._pool.vacate(install)
        # Until then, earlier steps may read the slot and the pages, and the memory that the vacancy was given.
        vacated = torch.cuda.current_stream().record_event()
        self._thread.submit(self._copy_and_report, vacancy, vacated)

    def _copy_and_report(self, vacancy: Vacancy, vacated: torch.cuda.Event) -> None:
        failure = ""
        try:
            self._copy(vacancy, vacated)
        except Exception as error:
            log.exception("An adapter's copy failed.")
            failure = first_line(error)
        self._report(Copied(vacancy.slot, failure))

    def _copy(self, vacancy: Vacancy, vacated: torch.cuda.Event) -> None:
        memory = self._memory_of(vacancy.handles)
        self._stream.wait_event(vacated)
        try:
            with torch.cuda.stream(self._stream):
                self._pool.fill(vacancy, memory, partial(self._transfer, memory))
        finally:
            # After a failure too, since the scheduler then gives the pages to another adapter.
            for buffer in self._buffers:
                buffer.copied.synchronize()

    def _transfer(self, memory: Memory, target: Tensor, handle: Handle, skip: int) -> None:
        """The device copies from one buffer while the next is being filled."""
        target_bytes = target.view(-1).view(torch.uint8)
        for start in range(0, len(target_bytes), BUFFER_BYTES):
            piece = target_bytes[start : start + BUFFER_BYTES]
            buffer = next(self._buffers_in_turn)
            staged = buffer.data[: len(piece)]
            buffer.copied.synchronize()
            memory.read_into(staged, handle, skip + start)
            piece.copy_(staged, non_blocking=True)
            buffer.copied.record(self._stream)


def _pinned_buffer() -> PinnedBuffer:
    data = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)
    return PinnedBuffer(data, torch.cuda.Event(blocking=True))  # A wait for it sleeps, and takes no core.
