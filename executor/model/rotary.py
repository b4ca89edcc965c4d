"""The cosines and sines of a step's tokens. The angles are float32, as they were in training."""

import torch
from torch import Tensor

from lorakeet.models.rope import Rope


class Rotary:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._rope = rope
        self._exponents = torch.arange(0, rope.dim, 2, device=device) / rope.dim
        self._frequencies, self._long_frequencies = (
            (1 / rope.theta ** self._exponents.cpu() / torch.tensor(divisors)).to(device)
            for divisors in (rope.divisors, rope.long_divisors or rope.divisors)
        )

    def write(self, out: Tensor, positions: Tensor, rows: Tensor, prompt_lengths: Tensor) -> None:
        """`out` is [tokens, dim], and `prompt_lengths` is by row."""
        rope, frequencies = self._rope, self._frequencies
        if rope.threshold:
            lengths, longer = torch.maximum(positions + 1, prompt_lengths[rows])[:, None], self._long_frequencies
            if rope.growth:
                stretch = (rope.growth * (lengths / rope.threshold - 1) + 1) ** (rope.dim / (rope.dim - 2))
                longer = 1 / (rope.theta * stretch) ** self._exponents
            frequencies = torch.where(lengths > rope.threshold, longer, frequencies)
        angles = positions[:, None] * frequencies
        torch.cat([angles.cos(), angles.sin()], 1, out=out)
        if rope.gain != 1:
            out *= rope.gain
