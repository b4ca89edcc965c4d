"""Copies adapters into the pages that the scheduler chose."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.kernels.step import staged
from lorakeet.link.plan import AdapterHandles, Capacity, Handle, Install
from lorakeet.link.shared_memory import Memory, dtype_of
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind

# Fills a contiguous tensor on the device from a handle's tensor, leaving out so many of its first bytes.
Transfer = Callable[[Tensor, Handle, int], None]


@dataclass(frozen=True)
class Resident:
    """What the host needs to know of an adapter without asking the device."""

    rank: int
    dense: bool  # whether it has a dense difference for a linear module
    added_tokens: int
    directory: Tensor
    embedding_entries: dict[int, list[int]]  # each embedding's row of the directory, by its index there
    head_entry: list[int]
    embedding_rows: Tensor  # the token ids that it lists in the embeddings, on the device
    head_rows: Tensor


@dataclass(frozen=True)
class Vacancy:
    """A slot and all the device memory that its next adapter needs."""

    slot: int
    pages: Sequence[int]
    handles: AdapterHandles
    embedding_rows: Tensor
    head_rows: Tensor


@dataclass
class Run:
    """Lines of an adapter that go to neighbouring pages, and so can be copied at once."""

    source: int  # the first line in the adapter
    target: int  # the first line in the pool
    count: int


class AdapterPool:
    def __init__(self, architecture: Architecture, kernels: Kernels, capacity: Capacity) -> None:
        page_lines = capacity.adapter_page_bytes // (LINE * kernels.dtype.itemsize)
        slots = capacity.adapter_slots + 1  # Slot 0 is the base model's.
        self.pool = PagedPool(
            storage=kernels.allocate((capacity.adapter_pages, page_lines, LINE), kernels.dtype),
            page_table=kernels.allocate((slots, capacity.adapter_pages), torch.int32),
            directory=kernels.allocate((slots, len(architecture.modules), len(Field)), torch.int32),
        )
        self._embedding_indices = [architecture.directory_index[table.name] for table in architecture.embeddings]
        self._head_index = architecture.directory_index[architecture.head.name]
        self._linear_indices = [
            architecture.directory_index[name]
            for name, module in architecture.modules.items()
            if module.kind is Kind.LINEAR
        ]
        self._device = kernels.device
        self._residents: dict[int, Resident] = {}
        # What every step asks about. The sets are replaced, never changed, since a copy ends on another thread.
        self.head_slots: frozenset[int] = frozenset()  # whose adapters change the head, or add tokens
        self.embedding_slots: frozenset[int] = frozenset()  # whose adapters change an embedding
        self._dense_slots: frozenset[int] = frozenset()
        self._ranks = [0] * slots

    def __getitem__(self, slot: int) -> Resident:
        return self._residents[slot]

    def largest_rank(self, slots: Iterable[int]) -> int:
        """It is at least 1 if any slot is an adapter's."""
        return max(map(self._ranks.__getitem__, slots), default=0)

    def any_dense(self, slots: Iterable[int]) -> bool:
        return not self._dense_slots.isdisjoint(slots)

    def install(self, install: Install, memory: Memory) -> None:
        """Copies an adapter as part of a step, which may use it at once."""
        transfer: Transfer = memory.read_into
        if self._device.type == "cuda":
            transfer = partial(_upload, memory)
        self.fill(self.vacate(install), memory, transfer)

    def vacate(self, install: Install) -> Vacancy:
        """The quick half of an install, which belongs on the steps' thread and stream."""
        (handles,) = install.handles
        self._residents.pop(install.slot, None)
        pages = staged(np.array(install.pages, np.int32), self._device)
        self.pool.page_table[install.slot, : len(pages)].copy_(pages, non_blocking=True)
        return Vacancy(
            slot=install.slot,
            pages=install.pages,
            handles=handles,
            embedding_rows=self._room_for(handles.embedding_rows),
            head_rows=self._room_for(handles.head_rows),
        )

    def fill(self, vacancy: Vacancy, memory: Memory, transfer: Transfer) -> None:
        """The slow half, which another thread may run beside steps that do not use the slot.

        The slot's whole directory is rewritten, so nothing of its last adapter can be reached.
        """
        handles = vacancy.handles
        lines = self.pool.storage.view(-1, LINE)
        line_bytes = LINE * lines.itemsize
        for run in _runs(vacancy.pages, self.pool.page_lines, total_lines=handles.weights.shape[0]):
            transfer(lines[run.target : run.target + run.count], handles.weights, run.source * line_bytes)
        transfer(self.pool.directory[vacancy.slot], handles.directory, 0)
        if len(vacancy.embedding_rows):
            transfer(vacancy.embedding_rows, handles.embedding_rows, 0)
        if len(vacancy.head_rows):
            transfer(vacancy.head_rows, handles.head_rows, 0)

        directory = memory.read(handles.directory)
        resident = Resident(
            rank=int(directory[:, Field.RANK].max()),
            dense=bool(directory[self._linear_indices, Field.DENSE].any()),
            added_tokens=handles.added_tokens,
            directory=directory,
            embedding_entries={index: directory[index].tolist() for index in self._embedding_indices},
            head_entry=directory[self._head_index].tolist(),
            embedding_rows=vacancy.embedding_rows,
            head_rows=vacancy.head_rows,
        )
        self._settle(vacancy.slot, resident)

    def install_dummy(self, slot: int, rank: int, dense: bool = False) -> None:
        """An adapter that changes nothing, but makes a step and its head launch what a real one of its kind would."""
        self.pool.directory[slot].zero_()
        head_entry = [0] * len(Field)
        head_entry[Field.RANK] = rank
        head_entry[Field.DENSE] = int(dense)
        no_ids = torch.empty(0, dtype=torch.int64)
        resident = Resident(
            rank=rank,
            dense=dense,
            added_tokens=0,
            directory=torch.zeros(self.pool.directory.shape[1:]),
            embedding_entries={index: [] for index in self._embedding_indices},
            head_entry=head_entry,
            embedding_rows=no_ids,
            head_rows=no_ids,
        )
        self._settle(slot, resident)

    def _room_for(self, handle: Handle) -> Tensor:
        return torch.empty(handle.shape, dtype=dtype_of(handle), device=self._device)

    def _settle(self, slot: int, resident: Resident) -> None:
        self._residents[slot] = resident
        self._ranks[slot] = max(1, resident.rank)
        changes_head = any(resident.head_entry) or resident.added_tokens > 0
        changes_embedding = any(any(entry) for entry in resident.embedding_entries.values())
        self.head_slots = _with_membership(self.head_slots, slot, changes_head)
        self.embedding_slots = _with_membership(self.embedding_slots, slot, changes_embedding)
        self._dense_slots = _with_membership(self._dense_slots, slot, resident.dense)


def _with_membership(slots: frozenset[int], slot: int, is_member: bool) -> frozenset[int]:
    return slots | {slot} if is_member else slots - {slot}


def _upload(memory: Memory, target: Tensor, handle: Handle, skip: int) -> None:
    """A transfer on the current stream, for which the host does not wait."""
    pinned = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
    memory.read_into(pinned, handle, skip)
    target.copy_(pinned, non_blocking=True)


def _runs(pages: Sequence[int], page_lines: int, total_lines: int) -> list[Run]:
    runs: list[Run] = []
    for index, page in enumerate(pages[: math.ceil(total_lines / page_lines)]):
        source = index * page_lines
        target = page * page_lines
        count = min(page_lines, total_lines - source)
        if runs and runs[-1].target + runs[-1].count == target:
            runs[-1].count += count
        else:
            runs.append(Run(source, target, count))
    return runs
