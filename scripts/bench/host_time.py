"""The processor time that an executor spends on a steady decode step on the GPU path, from plan to result.

A graph replays the layers, so the model's size does not matter, and a tiny one stands in. With --device cuda:0 nothing
is left out but the wait for the device. On the CPU, launches and replays are skipped, and torch's operations run on
tiny host tensors. That leaves out what Triton's launcher and CUDA's driver add to each launch, operation and copy, so
the table counts those. Example: python -m scripts.bench.host_time
"""

import gc
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lorakeet.executor.process.options import RunnerOptions
from lorakeet.executor.step import uploads
from lorakeet.executor.step.runner import Runner
from lorakeet.kernels.step import PAGE_TOKENS
from lorakeet.link import wire
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Plan, Sampling
from lorakeet.loading.config import describe
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import executor_pb2 as pb
from scripts.bench.markdown import print_table
from scripts.bench.steps import LocalExecutor
from scripts.bench.tenants import write_adapters

ROWS = 256
PROMPT_TOKENS = 512  # of the shortest row
CONTEXT = 2048
UNTIMED_STEPS = 5
CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": CONTEXT,
}
ADAPTER_COUNTS = (32, ROWS)
SAMPLINGS = {
    "greedy": Sampling(),
    "top-p and penalties": Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1),
}


class Times(NamedTuple):
    """A step's stages, in seconds of this thread."""

    decode: float
    execute: float
    result: float
    encode: float


class OperationCounter(TorchDispatchMode):
    """Counts torch's operations, but not views and allocations, which queue nothing on a device."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.lift_fresh.default:  # Every upload starts from a numpy array.
            self._counts["uploads"] += 1
        elif not operation.is_view and "empty" not in operation.name():
            self._counts["operations"] += 1
        return operation(*args, **(kwargs or {}))


@contextmanager
def without_device_work() -> Iterator[None]:
    """Skips launches and replays, and packs uploads as for a GPU."""
    from lorakeet.kernels.gpu.backend import TritonKernels

    def skip_launch(*_: object, drawn: Tensor | None = None, **__: object) -> None:
        if drawn is not None:  # Later operations index by the sampled tokens.
            drawn.numpy().fill(1)

    def skip_replay(_: TritonKernels, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        output = forward().zero_()
        return lambda: output

    with (
        mock.patch.multiple(TritonKernels, launch=skip_launch, capture=skip_replay),
        mock.patch.multiple(uploads, shares_memory=lambda _: False),
    ):
        yield


def write_model(folder: Path) -> ModelSpec:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    modules = describe(CONFIG, folder).architecture.modules.values()
    weights = {module.weight_name: torch.randn(module.weight_shape) for module in modules}
    save_file(weights, folder / "model.safetensors")
    return ModelSpec.from_pretrained(folder)


def decode_plans(runner: Runner, slots: list[int], sampling: Sampling) -> Iterator[bytes]:
    """Admits the rows, and yields each step's plan as it arrives. Their lengths differ, so each step has new pages."""
    lengths = [PROMPT_TOKENS + row for row in range(ROWS)]
    admissions = [
        Admission(row, [1] * length, length, replace(sampling, seed=row)) for row, length in enumerate(lengths)
    ]
    runner.execute(Plan(0, 0, admissions=admissions))
    for step in range(CONTEXT - max(lengths)):
        plan = Plan(0, step)
        chunks = []
        for row, length in enumerate(lengths):
            position = length - 1 + step
            chunks.append(Chunk(slots[row % len(slots)], row, start=position, count=1, scored=0, samples=1))
            if position % PAGE_TOKENS == 0:
                plan.page_writes.append((row, position // PAGE_TOKENS, row))
        plan.chunks = sorted(chunks)
        yield wire.encode_plan(plan, rank=0).SerializeToString()


def time_step(runner: Runner, message: bytes) -> Times:
    started = time.thread_time()
    plan = wire.decode_plan(pb.Plan.FromString(message))
    decoded = time.thread_time()
    outcome = runner.execute(plan)
    executed = time.thread_time()
    if outcome.done:
        outcome.done.synchronize()
    waited = time.thread_time()
    result = outcome.result()
    read = time.thread_time()
    wire.encode_result(result).SerializeToString()
    return Times(decoded - started, executed - decoded, read - waited, time.thread_time() - read)


def count_step(runner: Runner, message: bytes) -> Counter[str]:
    """Counts what a step queues on the device beside its graph."""
    counts: Counter[str] = Counter()
    with mock.patch.object(runner.kernels, "launch", wraps=runner.kernels.launch) as launch, OperationCounter(counts):
        time_step(runner, message)
    counts["launches"] = launch.call_count
    return counts


def measure(runner: Runner, plans: Iterator[bytes], steps: int) -> list[str]:
    for _ in range(UNTIMED_STEPS):
        time_step(runner, next(plans))
    times = [time_step(runner, next(plans)) for _ in range(steps)]
    counts = count_step(runner, next(plans))

    stages = [statistics.median(stage) for stage in zip(*times, strict=True)]
    totals = [sum(step) for step in times]
    seconds = [*stages, statistics.median(totals), statistics.fmean(totals)]
    queued = [counts["launches"], counts["operations"], counts["uploads"]]
    return [*(f"{1000 * value:.2f}" for value in seconds), *map(str, queued)]


@click.command(help=__doc__)
@click.option("--device", default="cpu", show_default=True)
@click.option("--steps", type=click.IntRange(1, 1000), default=500, show_default=True, help="Timed for each case.")
def main(device: str, steps: int) -> None:
    with ExitStack() as stack:
        if device == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
            stack.enter_context(without_device_work())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spec = write_model(folder / "model")
        adapter = write_adapters(spec, folder / "adapters", count=1) / "a0"
        options = RunnerOptions(max_batch_tokens=ROWS, kv_memory=1 << 24, adapter_memory=1 << 25)
        executor = LocalExecutor(spec, "triton", device, "float32", options)
        slots = [executor.install(adapter) for _ in range(max(ADAPTER_COUNTS))]
        torch.set_num_threads(1)  # Work on another thread would go uncounted.
        gc.freeze()  # as an executor does once it has loaded

        rows = []
        for adapters in ADAPTER_COUNTS:
            for name, sampling in SAMPLINGS.items():
                plans = decode_plans(executor.runner, slots[:adapters], sampling)
                rows.append([str(adapters), name, *measure(executor.runner, plans, steps)])

    print(f"Thread time in ms for a step of {ROWS} rows on {device}. The stages are medians.")
    if device == "cpu":
        print("Launches and replays were skipped, and no GPU driver was called.")
    stages = ["Decode plan", "Execute", "Read result", "Encode result"]
    print_table(["Adapters", "Sampling", *stages, "Median", "Mean", "Launches", "Operations", "Uploads"], rows)


if __name__ == "__main__":
    main()
