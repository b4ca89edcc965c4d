"""Copies adapters into the pages that the scheduler chose."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.link.plan import Capacity, Handle, Install
from lorakeet.link.shared_memory import Memory
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind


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
        # Every step asks for these two, by slot.
        self._ranks = [0] * slots
        self._is_dense = [False] * slots
        self._copy_stream = torch.cuda.Stream() if self._device.type == "cuda" else None

    def __getitem__(self, slot: int) -> Resident:
        return self._residents[slot]

    def largest_rank(self, slots: Iterable[int]) -> int:
        """It is at least 1 if any slot is an adapter's."""
        return max(map(self._ranks.__getitem__, slots), default=0)

    def any_dense(self, slots: Iterable[int]) -> bool:
        return any(map(self._is_dense.__getitem__, slots))

    def install(self, install: Install, memory: Memory) -> None:
        """The slot's whole directory is rewritten, so nothing of its last adapter can be reached."""
        (handles,) = install.handles
        pinned = self._copy_stream is not None
        self._copy_weights(handles.weights, install.pages, memory)

        pages = torch.tensor(install.pages, dtype=torch.int32, pin_memory=pinned)
        self.pool.page_table[install.slot, : len(pages)].copy_(pages, non_blocking=True)
        directory = memory.read(handles.directory, pinned)
        self.pool.directory[install.slot].copy_(directory, non_blocking=True)

        resident = Resident(
            rank=int(directory[:, Field.RANK].max()),
            dense=bool(directory[self._linear_indices, Field.DENSE].any()),
            added_tokens=handles.added_tokens,
            directory=directory,
            embedding_entries={index: directory[index].tolist() for index in self._embedding_indices},
            head_entry=directory[self._head_index].tolist(),
            embedding_rows=memory.read(handles.embedding_rows, pinned).to(self._device, non_blocking=True),
            head_rows=memory.read(handles.head_rows, pinned).to(self._device, non_blocking=True),
        )
        self._settle(install.slot, resident)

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

    def _settle(self, slot: int, resident: Resident) -> None:
        self._residents[slot] = resident
        self._ranks[slot] = max(1, resident.rank)
        self._is_dense[slot] = resident.dense

    def _copy_weights(self, handle: Handle, pages: Sequence[int], memory: Memory) -> None:
        lines = self.pool.storage.view(-1, LINE)
        runs = _runs(pages, self.pool.page_lines, total_lines=handle.shape[0])
        if self._copy_stream is None:
            for run in runs:
                memory.read_into(lines[run.target : run.target + run.count], handle, run.source * lines[0].nbytes)
            return
        # No plan in flight uses these pages, so the copy may overlap the step that is still running.
        weights = memory.read(handle, pinned=True)
        with torch.cuda.stream(self._copy_stream):
            for run in runs:
                source = weights[run.source : run.source + run.count]
                lines[run.target : run.target + run.count].copy_(source, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)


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
