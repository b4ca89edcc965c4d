"""A table of rotary position embeddings, as the frequencies that follow from a config."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Pair i of a head turns by 1 / (theta ** (2 i / dim) * divisors[i]) for each position.

    Past `threshold` tokens the frequencies depend on a length. For each token that is its own position plus 1, or its
    prompt's length if that is more, which is what transformers' `generate` does.
    """

    dim: int  # how many values of each head are rotated
    theta: float
    max_positions: int
    gain: float = 1.0  # It multiplies the cosines and sines.
    threshold: int | None = None
    growth: float | None = None  # Past the threshold, theta grows with the length by this factor.
    divisors: tuple[float, ...]
    long_divisors: tuple[float, ...] | None = None  # Past the threshold, these replace `divisors`.
    restarts: bool = False  # A sequence that grows past the threshold runs again from its start, as a long prompt.
    still_pairs: int = 0  # how many of the last pairs do not turn at all

    @property
    def pairs(self) -> int:
        return self.dim // 2

    def is_long(self, length: int) -> bool:
        return self.threshold is not None and length > self.threshold

    def depends_on(self, length: int) -> bool:
        """Whether this length has frequencies of its own."""
        return self.is_long(length) and self.growth is not None
