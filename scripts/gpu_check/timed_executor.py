"""The timed model in an executor in this process, and the steps that the stages put to it."""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Plan, Sampling
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from scripts.gpu_check import random_model
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.report import Report

GREEDY = Sampling()
NO_ADAPTER = 0


class Row(NamedTuple):
    """A request that has run `context` tokens, and runs `count` more in the timed step."""

    slot: int
    context: int
    count: int = 1
    sampling: Sampling = GREEDY


class TimedExecutor:
    def __init__(self, bench: Bench, spec: ModelSpec, report: Report) -> None:
        self.spec = spec
        self._bench = bench
        self._sizes = bench.sizes
        cache = bench.describe_cache()
        started = time.perf_counter()
        self.local = LocalExecutor(spec, "auto", bench.device_name, bench.dtype_name, bench.runner_options)
        report.figure(f"loading and warming up, {cache}", time.perf_counter() - started, "s")
        self.runner = self.local.runner
        report.fact("kernels", self.runner.kernels.name, detail=True)
        report.fact("tuning file", str(bench.saved_tuning or "none"))

        adapters = (random_model.draw_adapter(bench, spec, self._sizes.rank) for _ in range(self._sizes.rows))
        self.slots = [self.local.install_model(adapter) for adapter in adapters]

    def decoding_rows(self, count: int, sampling: Sampling = GREEDY) -> list[Row]:
        """The rows take the adapters in turn."""
        slots = [self.slots[index % len(self.slots)] for index in range(count)]
        return [Row(slot, self._sizes.context, sampling=sampling) for slot in slots]

    def prepare(self, rows: Sequence[Row]) -> Plan:
        """Replaces all rows with these, fills their KV cache, and returns their step. It can run many times."""
        self.runner.execute(self._admit(rows)).result()
        budget = self.runner.capacity.max_batch_tokens
        for index, row in enumerate(rows):
            for start in range(0, row.context, budget):
                chunk = Chunk(row.slot, index, start, min(budget, row.context - start), scored=0, samples=0)
                self.runner.execute(Plan(0, 0, chunks=[chunk])).result()
        chunks = [Chunk(row.slot, index, row.context, row.count, scored=0, samples=1) for index, row in enumerate(rows)]
        return Plan(0, 0, chunks=sorted(chunks))

    def seconds(self, plan: Plan) -> float:
        return statistics.median(self.local.seconds(plan, self._sizes.repeats) for _ in range(self._sizes.rounds))

    def _admit(self, rows: Sequence[Row]) -> Plan:
        """The pages are shuffled, as a server's soon are."""
        capacity = self.runner.capacity
        generator = random.Random(0)
        free_pages = generator.sample(range(capacity.kv_pages), capacity.kv_pages)
        plan = Plan(0, 0)
        for index, row in enumerate(rows):
            length = row.context + row.count
            page_count = capacity.pages_for(length)
            if index >= capacity.rows or length >= capacity.max_context or page_count > len(free_pages):
                raise ValueError(f"the KV cache of this card is too small for row {index + 1}, of {length} tokens")
            tokens = generator.choices(range(self._sizes.vocabulary), k=length)
            prompt_length = length if row.count > 1 else length // 2  # Penalties count what follows the prompt.
            plan.admissions.append(Admission(index, tokens, prompt_length, row.sampling))
            plan.page_writes += [(index, place, free_pages.pop()) for place in range(page_count)]
        return plan


@contextmanager
def timed_executor(bench: Bench, report: Report) -> Iterator[TimedExecutor]:
    with tempfile.TemporaryDirectory() as folder:
        spec = random_model.write_config(bench, Path(folder))
        with random_model.weights_on_device(bench, spec):
            yield TimedExecutor(bench, spec, report)
