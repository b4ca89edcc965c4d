"""An executor in this process, driven by hand-made plans: for timing single steps, and for tests."""

import math
import time
from dataclasses import replace
from pathlib import Path

from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.process.loader import load_runner
from lorakeet.executor.process.options import RunnerOptions
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Install, Plan, Sampling
from lorakeet.link.shared_memory import Region, SharedMemory, SharedMemoryReader
from lorakeet.loading.checkpoint import Checkpoint, torch_dtype
from lorakeet.loading.rounding import rounding_under_adapters
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from lorakeet.lora.formats import read_saved
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.packing import pack
from lorakeet.models.sharding import plan_shards


class LocalExecutor:
    def __init__(self, spec: ModelSpec, kernels: str, device: str, dtype: str, options: RunnerOptions) -> None:
        self._spec = spec
        self._shards = plan_shards(spec.architecture)
        self._dtype = torch_dtype(dtype)
        self._rounding = rounding_under_adapters(options.quantize)
        self._memory = SharedMemory()
        self.memory = SharedMemoryReader.open(self._memory.path, self._memory.run)
        self.runner = load_runner(spec, Parallel(self._shards), kernels, device, dtype, options)
        self.admissions: list[Admission] = []  # of the last `step_plan`
        self._last_slot = 0
        self._used_pages = 0

    def install(self, folder: Path) -> int:
        """Returns the adapter's slot."""
        saved = read_saved(find_files(folder), self._spec.architecture)
        return self.install_model(LoRAModel.from_saved(saved, self._spec))

    def install_model(self, model: LoRAModel) -> int:
        install, region = self.stage(model)
        self.runner.execute(Plan(0, 0, [install]), self.memory).result()
        self._memory.free(region)
        return install.slot

    def stage(self, model: LoRAModel) -> tuple[Install, Region]:
        """Puts an adapter in shared memory, and chooses its slot and its pages."""
        packed = pack(model, self._shards, Checkpoint(self._spec, self._rounding), self._dtype)
        region, handles = self._memory.write(packed.tensors)
        page_count = math.ceil(packed.size / self.runner.capacity.adapter_page_bytes)
        pages = range(self._used_pages, self._used_pages + page_count)
        self._used_pages += page_count
        self._last_slot += 1
        return Install(self._last_slot, pages, packed.handles_by_rank(handles)), region

    def admit(self, admissions: list[Admission], row_tokens: int) -> None:
        """Gives each row a state, and pages of its own in every group for `row_tokens` tokens."""
        capacity = self.runner.capacity
        row_pages = capacity.pages_for(row_tokens)
        plan = Plan(0, 0)
        for admission in admissions:
            row = admission.row
            end = (row + 1) * capacity.groups * row_pages
            if row >= capacity.rows or end > capacity.kv_pages:
                raise ValueError(f"the KV memory is too small for {row + 1} rows of {row_tokens} tokens")
            plan.admissions.append(replace(admission, state=row))
            for group in range(capacity.groups):
                table_row = capacity.table_row(group, row)
                first_page = (row * capacity.groups + group) * row_pages
                plan.page_writes += [(table_row, index, first_page + index) for index in range(row_pages)]
        self.runner.execute(plan)

    def step_plan(self, slots: list[int], start: int, count: int) -> Plan:
        """Admits a row for each slot, and returns a plan that runs `count` of its tokens from `start`."""
        length = start + count
        self.admissions = [
            Admission(row, [row + at % 200 for at in range(length)], length, Sampling(), state=row)
            for row in range(len(slots))
        ]
        self.admit(self.admissions, length)
        budget = self.runner.capacity.max_batch_tokens
        for row, slot in enumerate(slots):
            for at in range(0, start, budget):
                self.runner.execute(Plan(0, 0, chunks=[Chunk(slot, row, at, min(budget, start - at), 0, 0)]))
        return Plan(0, 0, chunks=[Chunk(slot, row, start, count, 0, 1) for row, slot in enumerate(slots)])

    def seconds(self, plan: Plan, repeats: int) -> float:
        """For one step, with the steps back to back as two plans in flight keep them."""
        self.runner.execute(plan).result()
        started = time.perf_counter()
        running = self.runner.execute(plan)
        for _ in range(repeats - 1):
            queued = self.runner.execute(plan)
            running.result()
            running = queued
        running.result()
        return (time.perf_counter() - started) / repeats
