"""What this machine could do at best, from its measured rates of arithmetic and of reading memory."""

import timeit
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch

from lorakeet.loading.spec import ModelSpec
from lorakeet.models.architecture import by_name
from lorakeet.models.modules import Kind
from scripts.bench import probes
from scripts.load.jobs import Job

VALUE_BYTES = 2  # of a 16-bit value


@dataclass(frozen=True)
class Machine:
    flops: float
    integer_operations: float  # a second, on 8 bits
    bytes_per_second: float

    @classmethod
    def measure(cls) -> "Machine":
        square = torch.randn(1536, 1536)
        multiply = min(timeit.repeat(lambda: square @ square, number=1, repeat=15))
        return cls(2 * len(square) ** 3 / multiply, probes.integer_rate(), probes.read_rate())

    def best_of(self, other: "Machine") -> "Machine":
        return Machine(*map(max, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Costs:
    """Counts of values, for 16-bit weights and adapters on all seven projections."""

    layers: int
    head: int
    adapter: int
    kv: int  # for one token
    attention: int  # products for one pair of tokens

    @classmethod
    def of(cls, spec: ModelSpec, rank: int = 16) -> "Costs":
        architecture = spec.architecture
        linear = [module for module in by_name(architecture.stack.units()).values() if module.kind is Kind.LINEAR]
        every_heads = [attention.heads for attention in architecture.attentions]
        return cls(
            layers=sum(module.inputs * module.outputs for module in linear),
            head=architecture.vocab_size * architecture.hidden_size,
            adapter=sum(rank * (module.inputs + module.outputs) for module in linear),
            kv=sum(2 * heads.kv * heads.dim for heads in every_heads),
            attention=sum(2 * heads.query * heads.dim for heads in every_heads),
        )

    def flops(self, jobs: Sequence[Job], start: int, count: int) -> float:
        """To run `count` tokens of each job from position `start`, and sample once."""
        adapted_jobs = [job for job in jobs if job.adapter]
        weights = len(jobs) * self.layers + len(adapted_jobs) * self.adapter
        attended_pairs = count * (start + (count + 1) / 2)
        products = count * weights + len(jobs) * (self.head + self.attention * attended_pairs)
        return 2 * products

    def step_bytes(self, rows: int, adapters: int, context: int) -> int:
        return VALUE_BYTES * (self.layers + self.head + adapters * self.adapter + rows * context * self.kv)

    def least_seconds(self, jobs: Sequence[Job], machine: Machine) -> float:
        """Each step takes as long as its arithmetic or its reading, whichever is slower."""
        prompt = len(jobs[0].prompt)
        adapters = len({job.adapter for job in jobs if job.adapter})
        seconds = self.flops(jobs, 0, prompt) / machine.flops
        for position in range(prompt, prompt + jobs[0].output_tokens - 1):
            reading = self.step_bytes(len(jobs), adapters, position) / machine.bytes_per_second
            seconds += max(self.flops(jobs, position, 1) / machine.flops, reading)
        return seconds
