"""The RoPE types that a config can name. Each has its own parameters, and changes the plain table in its own way."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveFloat

from lorakeet.common.errors import quoted
from lorakeet.models.options import MAX_SIZE, Options, Size
from lorakeet.models.rope import Rope

# These name the type, or say nothing about the frequencies.
LABELS = {"rope_type", "type", "finetuned", "max_position_embeddings"}


class Parameters(Options):
    """Those that every type has."""

    rope_theta: PositiveFloat
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    original_max_position_embeddings: Size

    def scale(self, plain: Rope) -> Rope:
        raise NotImplementedError

    def rotated_values(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def stretch(self, plain: Rope) -> float:
        """How much longer the context is than in training, which is the factor of a type that states none."""
        return plain.max_positions / self.original_max_position_embeddings


class Default(Parameters):
    divisors: tuple[PositiveFloat, ...] | None = None  # GGUF stores a scaled table as one for each frequency.

    def scale(self, plain: Rope) -> Rope:
        if self.divisors is None:
            return plain
        return replace(plain, divisors=_one_for_each_pair("divisors", self.divisors, plain))


class Linear(Parameters):
    factor: PositiveFloat

    def scale(self, plain: Rope) -> Rope:
        return replace(plain, divisors=(self.factor,) * plain.pairs)


class Proportional(Parameters):
    """Keeps the first of a whole head's frequencies and stops the others, where other types shorten the table."""

    factor: PositiveFloat = 1

    def rotated_values(self, head_dim: int) -> int:
        return head_dim

    def scale(self, plain: Rope) -> Rope:
        turning_pairs = int(self.partial_rotary_factor * plain.dim // 2)
        return replace(plain, divisors=(self.factor,) * plain.pairs, still_pairs=plain.pairs - turning_pairs)


class Dynamic(Parameters):
    factor: PositiveFloat

    def scale(self, plain: Rope) -> Rope:
        longest = int(plain.max_positions * max(1, self.factor))
        return replace(plain, threshold=plain.max_positions, growth=self.factor, max_positions=longest)


class ByFrequency(Parameters):
    """Slows the low frequencies, keeps the high ones, and blends those between."""

    factor: PositiveFloat
    low_freq_factor: float
    high_freq_factor: float

    def scale(self, plain: Rope) -> Rope:
        band = (self.high_freq_factor - self.low_freq_factor) or 1e-9
        slowed_shares = []
        for pair in range(plain.pairs):
            wavelength = 2 * math.pi * plain.theta ** (2 * pair / plain.dim)
            turns_in_training = self.original_max_position_embeddings / wavelength
            slowed_shares.append((self.high_freq_factor - turns_in_training) / band)
        return replace(plain, divisors=_blend(slowed_shares, self.factor))


class Yarn(Parameters):
    factor: PositiveFloat | None = None
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    beta_fast: float = Field(0, ge=0, le=MAX_SIZE)
    beta_slow: float = Field(0, ge=0, le=MAX_SIZE)
    truncate: bool = True

    def scale(self, plain: Rope) -> Rope:
        factor = self.factor or self.stretch(plain)
        first, last = self._ramp(plain)
        ramp_length = (last - first) or 1e-3
        slowed_shares = [(pair - first) / ramp_length for pair in range(plain.pairs)]
        longest = max(plain.max_positions, int(self.original_max_position_embeddings * factor))
        return replace(plain, divisors=_blend(slowed_shares, factor), gain=self._gain(factor), max_positions=longest)

    def _ramp(self, plain: Rope) -> tuple[float, float]:
        """The last pair that keeps its frequency, and the first that is slowed in full."""

        def pair_that_turns(times: float) -> float:
            return plain.pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * times), plain.theta)

        first = pair_that_turns(self.beta_fast or 32)
        last = pair_that_turns(self.beta_slow or 1)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        return max(first, 0), min(last, plain.dim - 1)

    def _gain(self, factor: float) -> float:
        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(1, factor))

        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return gain(self.mscale) / gain(self.mscale_all_dim)
        return gain(1)


class LongRope(Parameters):
    factor: PositiveFloat | None = None
    attention_factor: float | None = None
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]

    def scale(self, plain: Rope) -> Rope:
        return replace(
            plain,
            divisors=_one_for_each_pair("short_factor", self.short_factor, plain),
            long_divisors=_one_for_each_pair("long_factor", self.long_factor, plain),
            threshold=self.original_max_position_embeddings,
            gain=self._gain(self.factor or self.stretch(plain)),
        )

    def _gain(self, factor: float) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(1, factor)) / math.log(self.original_max_position_embeddings))


TYPES: dict[str, type[Parameters]] = {
    "default": Default,
    "linear": Linear,
    "proportional": Proportional,
    "dynamic": Dynamic,
    "llama3": ByFrequency,
    "yarn": Yarn,
    "longrope": LongRope,
}


def read_rope(given: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    parameters = _read_parameters({"original_max_position_embeddings": max_positions, **given})
    dim = parameters.rotated_values(head_dim)
    if dim % 2 or not dim:
        raise ValueError(f"its head_dim and partial_rotary_factor would rotate {dim} of {head_dim} values")
    plain = Rope(dim=dim, theta=parameters.rope_theta, max_positions=max_positions, divisors=(1.0,) * (dim // 2))
    problem = f"its RoPE parameters give no usable frequencies: {quoted(dict(given))}"
    try:
        rope = parameters.scale(plain)
    except ArithmeticError as error:
        raise ValueError(problem) from error
    if not math.isfinite(rope.gain) or not all(0 < divisor < math.inf for divisor in rope.divisors):
        raise ValueError(problem)
    if rope.max_positions > MAX_SIZE:
        raise ValueError(f"its RoPE factor stretches its context past {MAX_SIZE} tokens")
    return rope


def _read_parameters(given: Mapping[str, Any]) -> Parameters:
    rope_type = str(given.get("rope_type") or given.get("type") or "default")
    if rope_type not in TYPES:
        raise ValueError(f"its RoPE type is {rope_type!r}; supported: {', '.join(TYPES)}")
    unknown = given.keys() - TYPES[rope_type].model_fields.keys() - LABELS
    if given.get("factor") == 1:
        unknown.discard("factor")
    if unknown:
        raise ValueError(f"its RoPE parameters include {sorted(unknown)}, which {rope_type} RoPE does not have")
    return TYPES[rope_type].read(given, subject=f"{rope_type} RoPE")


def _one_for_each_pair(name: str, divisors: tuple[float, ...], plain: Rope) -> tuple[float, ...]:
    if len(divisors) != plain.pairs:
        raise ValueError(f"its RoPE {name} has {len(divisors)} values, where {plain.pairs} are needed")
    return divisors


def _blend(slowed_shares: Sequence[float], factor: float) -> tuple[float, ...]:
    """Divisors for frequencies of which a share, cut to between 0 and 1, is slowed by `factor`."""
    divisors = []
    for share in slowed_shares:
        share = min(1, max(0, share))
        divisors.append(1 / (1 + share * (1 / factor - 1)))
    return tuple(divisors)
