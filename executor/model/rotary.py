"""The cosines and sines of a step's tokens. The angles are float32, as they were in training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorakeet.kernels.step import Step
from lorakeet.models.rope import Rope


class Rotary:
    """Fills each of a step's RoPE tables."""

    def __init__(self, ropes: Sequence[Rope], device: torch.device) -> None:
        self.widths = [rope.dim for rope in ropes]
        self._tables = [Table(rope, device) for rope in ropes]

    def write(self, step: Step, tokens: int, prompt_lengths: Tensor) -> None:
        """Writes the first `tokens` tokens, which leaves out any padding. `prompt_lengths` is by row."""
        for table, out in zip(self._tables, step.ropes, strict=True):
            table.write(out[:tokens], step.positions[:tokens], step.rows[:tokens], prompt_lengths)


class Table:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._rope = rope
        exponents = torch.arange(0, rope.dim, 2) / rope.dim
        plain_frequencies = 1 / rope.theta**exponents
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
