"""Where a stage runs, at which sizes, and how it times."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lorakeet.executor.process.options import RunnerOptions
from scripts.gpu_check.report import TUNING_FILE, Job


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The defaults are the case of the targets: Llama-3.1-8B's shape, with a distinct adapter in each row."""

    vocabulary: int = 128256
    hidden: int = 4096
    intermediate: int = 14336
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    own_head_dim: int | None = None  # if the heads do not add up to `hidden`
    max_positions: int = 131072
    experts: int = 0  # With any, the model is a Qwen3-MoE, and `intermediate` is an expert's width.
    chosen: int = 0

    rows: int = 32
    rank: int = 16
    context: int = 512  # tokens in a row
    chunk: int = 256  # prompt tokens in a mixed step
    prompt: int = 4096
    long_row: int = 32768
    most_rows: int = 256
    request_prompt: int = 64  # tokens, in the race with PEFT
    request_output: int = 32
    options: RunnerOptions = RunnerOptions()  # noqa: RUF009  It is frozen.

    copied_bytes: int = 1 << 30
    square: int = 8192  # the side of the product that shows the rate of arithmetic
    uncached_bytes: int = 256 << 20  # Timed kernels go round this many bytes of weights: several times any L2 cache.
    rounds: int = 5
    repeats: int = 20  # in a round
    workers: int = 8
    most_candidates: int | None = None  # of a kernel's tile sizes
    most_products: int | None = None  # of a layer, where kernels are timed by themselves

    @property
    def head_dim(self) -> int:
        return self.own_head_dim or self.hidden // self.heads


REHEARSAL = Sizes(
    vocabulary=512,
    hidden=128,
    intermediate=128,
    layers=1,
    heads=2,
    kv_heads=1,
    max_positions=64,
    rows=2,
    context=3,
    chunk=2,
    prompt=4,
    long_row=20,
    most_rows=4,
    request_prompt=6,
    request_output=3,
    options=RunnerOptions(max_batch_tokens=4, kv_memory=1 << 20, adapter_memory=4 << 20),
    copied_bytes=1 << 16,
    square=32,
    uncached_bytes=0,
    rounds=1,
    repeats=1,
    workers=1,
    most_candidates=2,
    most_products=1,
)


@dataclass(frozen=True)
class Bench:
    job: Job
    sizes: Sizes
    device_name: str
    dtype_name: str

    @classmethod
    def for_job(cls, job: Job) -> "Bench":
        device_name = "cuda" if torch.cuda.is_available() else "cpu"
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # The interpreter cannot multiply bfloat16.
        dtype_name = "float16" if is_interpreted else "bfloat16"
        return cls(job, REHEARSAL if job.rehearsal else Sizes(), device_name, dtype_name)

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_name)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @property
    def is_gpu(self) -> bool:
        return self.device_name == "cuda"

    @property
    def tuning_file(self) -> Path:
        """Where tile sizes are saved. A rehearsal's never reach a server's file."""
        from lorakeet.executor.process.tuning_file import default_path

        if self.job.rehearsal:
            return Path(self.job.folder, TUNING_FILE)
        return Path(self.job.tuning_file or default_path())

    @property
    def saved_tuning(self) -> Path | None:
        """The file that this stage's kernels read, if anything has been tuned."""
        return self.tuning_file if self.tuning_file.exists() else None

    @property
    def runner_options(self) -> RunnerOptions:
        return replace(self.sizes.options, tuning_file=self.saved_tuning)

    def describe_cache(self) -> str:
        """A start is much quicker once an earlier stage has compiled its kernels."""
        from triton import knobs

        count = len(list(Path(knobs.cache.dir).glob("*/*.cubin")))
        return f"with {count} kernels in Triton's cache"

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Zeros would hide faults, and a GPU multiplies them faster than real values."""
        return torch.randn(shape, dtype=self.dtype, device=self.device).mul_(scale)

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def seconds(self, work: Callable[[], object]) -> float:
        """Times one call, as the median of some rounds of calls that follow each other without a wait."""
        work()
        rounds = []
        for _ in range(self.sizes.rounds):
            self.wait()
            started = time.perf_counter()
            for _ in range(self.sizes.repeats):
                work()
            self.wait()
            rounds.append((time.perf_counter() - started) / self.sizes.repeats)
        return statistics.median(rounds)

    def copy_bandwidth(self) -> float:
        """Bytes read and written in a second."""
        source = self.random(self.sizes.copied_bytes // self.dtype.itemsize)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))
