"""What the layers read by a token's position. RoPE's angles are float32, as they were in training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorakeet.kernels.step import Step
from lorakeet.models.parts import QueryScale
from lorakeet.models.rope import Rope


class Rotary:
    """Fills each of a step's tables."""

    def __init__(self, tables: Sequence[Rope | QueryScale], device: torch.device) -> None:
        self._tables = [RopeTable(table, device) if isinstance(table, Rope) else ScaleTable(table) for table in tables]
        self.widths = [table.width for table in self._tables]

    def write(self, step: Step, tokens: int, prompt_lengths: Tensor) -> None:
        """Writes the first `tokens` tokens, which leaves out any padding. `prompt_lengths` is by row."""
        for table, out in zip(self._tables, step.ropes, strict=True):
            table.write(out[:tokens], step.positions[:tokens], step.rows[:tokens], prompt_lengths)


class ScaleTable:
    width = 1

    def __init__(self, scale: QueryScale) -> None:
        self._scale = scale

    def write(self, out: Tensor, positions: Tensor, rows: Tensor, prompt_lengths: Tensor) -> None:
        periods = positions.long()[:, None] // self._scale.period
        # In float32, torch's logarithm might round a token's value by its place in the batch.
        out.copy_(1 + self._scale.beta * periods.double().log1p())


class RopeTable:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._rope = rope
        self.width = rope.dim
        exponents = torch.arange(0, rope.dim, 2) / rope.dim
        plain_frequencies = 1 / rope.theta**exponents
        plain_frequencies[rope.pairs - rope.still_pairs :] = 0
        self._exponents = exponents.to(device)
        self._frequencies = (plain_frequencies / torch.tensor(rope.divisors)).to(device)
        self._long_frequencies = (plain_frequencies / torch.tensor(rope.long_divisors or rope.divisors)).to(device)

    def write(self, out: Tensor, positions: Tensor, rows: Tensor, prompt_lengths: Tensor) -> None:
        frequencies = self._frequencies
        if self._rope.threshold:
            lengths = torch.maximum(positions + 1, prompt_lengths[rows])[:, None]
            past_threshold = self._frequencies_past(self._rope.threshold, lengths)
            frequencies = torch.where(lengths > self._rope.threshold, past_threshold, frequencies)
        angles = positions[:, None] * frequencies
        torch.cat([angles.cos(), angles.sin()], 1, out=out)
        if self._rope.gain != 1:
            out *= self._rope.gain

    def _frequencies_past(self, threshold: int, lengths: Tensor) -> Tensor:
        rope = self._rope
        if rope.growth is None:
            return self._long_frequencies
        # In float32, torch's power would round a token's value by its place in the batch.
        stretch = rope.growth * (lengths.double() / threshold - 1) + 1
        theta = rope.theta * stretch ** (rope.dim / (rope.dim - 2))
        frequencies: Tensor = 1 / theta**self._exponents
        return frequencies.float()
