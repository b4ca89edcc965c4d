"""Copies adapters into the pages that the scheduler chose."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.link.plan import Capacity, Install
from lorakeet.link.shared_memory import Memory
from lorakeet.loading.spec import EMBEDDING, HEAD, ModelSpec


@dataclass(frozen=True)
class Resident:
    """What the host needs to know of an adapter without asking the device."""

    rank: int
    added_tokens: int
    directory: Tensor
    embedding: list[int]  # its entry in that
    head: list[int]
    embedding_rows: Tensor
    head_rows: Tensor


class AdapterPool:
    def __init__(self, spec: ModelSpec, kernels: Kernels, capacity: Capacity) -> None:
        page_lines = capacity.adapter_page_bytes // (LINE * kernels.dtype.itemsize)
        slots = capacity.adapter_slots + 1
        self.pool = PagedPool(
            kernels.allocate((capacity.adapter_pages, page_lines, LINE), kernels.dtype),
            kernels.allocate((slots, capacity.adapter_pages), torch.int32),
            kernels.allocate((slots, len(spec.modules), len(Field)), torch.int32),
        )
        self._spec, self._device = spec, kernels.device
        self._residents: dict[int, Resident] = {}
        self._copy_stream = torch.cuda.Stream() if self._device.type == "cuda" else None

    def __getitem__(self, slot: int) -> Resident:
        return self._residents[slot]

    def largest_rank(self, slots: Iterable[int]) -> int:
        """At least 1 if any slot is an adapter's."""
        return max((max(1, self._residents[slot].rank) for slot in slots if slot), default=0)

    def install(self, install: Install, memory: Memory) -> None:
        """The slot's whole directory is rewritten, so nothing of its last adapter can be reached."""
        image, pinned = install.images[0], self._copy_stream is not None
        self._copy_weights(install, memory)
        pages = torch.tensor(install.pages, dtype=torch.int32, pin_memory=pinned)
        self.pool.page_table[install.slot, : len(pages)].copy_(pages, non_blocking=True)
        handles = image.embedding_rows, image.head_rows
        rows = [memory.read(handle, pinned).to(self._device, non_blocking=True) for handle in handles]
        self._describe(install.slot, memory.read(image.directory, pinned), image.added_tokens, rows)

    def install_dummy(self, slot: int, rank: int) -> None:
        """An adapter that changes nothing, but makes a step take the shape that `rank` gives it."""
        nothing, directory = torch.empty(0, dtype=torch.int64), torch.zeros(self.pool.directory.shape[1:])
        self._residents[slot] = Resident(rank, 0, directory, [], [], nothing, nothing)

    def _describe(self, slot: int, directory: Tensor, added_tokens: int, rows: list[Tensor]) -> None:
        self.pool.directory[slot].copy_(directory, non_blocking=True)
        embedding, head = (directory[self._spec.modules[name].part].tolist() for name in (EMBEDDING, HEAD))
        self._residents[slot] = Resident(
            int(directory[:, Field.RANK].max()), added_tokens, directory, embedding, head, *rows
        )

    def _copy_weights(self, install: Install, memory: Memory) -> None:
        handle, lines = install.images[0].weights, self.pool.storage.view(-1, LINE)
        runs = _line_runs(install.pages, self.pool.page_lines, handle.shape[0])
        if self._copy_stream is None:
            for source, target, count in runs:
                memory.read_into(lines[target : target + count], handle, source * lines[0].nbytes)
            return
        # No plan in flight uses these pages, so the copy may overlap the step that is still running.
        weights = memory.read(handle, pinned=True)
        with torch.cuda.stream(self._copy_stream):
            for source, target, count in runs:
                lines[target : target + count].copy_(weights[source : source + count], non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)


def _line_runs(pages: Sequence[int], page_lines: int, total: int) -> Iterator[tuple[int, int, int]]:
    """For each run of neighbouring pages: its first line in the adapter, its first in the pool, and its length."""
    for _, group in groupby(enumerate(pages[: -(-total // page_lines)]), lambda pair: pair[1] - pair[0]):
        (index, page), *rest = group
        yield index * page_lines, page * page_lines, min((1 + len(rest)) * page_lines, total - index * page_lines)
