"""Rotary position embeddings: a config's settings, and the frequencies that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ORIGINAL = "original_max_position_embeddings"
COMMON_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "finetuned",
    "max_position_embeddings",
    ORIGINAL,
}
KEYS = {
    "default": {"divisors"},  # GGUF stores Llama 3's scaling as one for each frequency.
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


@dataclass(frozen=True)
class Rope:
    """Pair i turns by 1 / (theta ** (2 i / dim) * divisors[i]) for each position.

    Past `threshold` tokens the frequencies may depend on a length. For each token that is its own position plus 1, or
    its prompt's length if that is more, which is what transformers' `generate` does.
    """

    dim: int  # the values of each head that are rotated
    theta: float
    divisors: tuple[float, ...]
    gain: float = 1.0
    threshold: int = 0
    long_divisors: tuple[float, ...] = ()  # longrope
    growth: float = 0.0  # dynamic

    def prompt_class(self, length: int) -> int:
        """Prompts of one class have the same keys for the same prefix."""
        return 0 if length <= self.threshold or not self.threshold else length if self.growth else 1


def read_rope(config: Mapping[str, Any], head_dim: int, positions: int, default_theta: float) -> tuple[Rope, int]:
    """Also returns the longest context, which some types stretch past the config's `positions`."""
    given = config.get("rope_scaling") or {}
    given = {key: value for key, value in ((config.get("rope_parameters") or {}) | given).items() if value is not None}
    if (kind := given.get("rope_type") or given.get("type") or "default") not in KEYS:
        raise ValueError(f"its RoPE type is {kind!r}; supported: {', '.join(KEYS)}")
    if unknown := given.keys() - KEYS[kind] - COMMON_KEYS - ({"factor"} if given.get("factor") == 1 else set()):
        raise ValueError(f"its RoPE parameters include {sorted(unknown)}, which {kind} RoPE does not have")
    theta = float(given.get("rope_theta") or config.get("rope_theta") or default_theta)
    dim = int(head_dim * (given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1))
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"its head_dim and partial_rotary_factor would rotate {dim} of {head_dim} values")
    original = config.get(ORIGINAL) or given.get(ORIGINAL) or positions

    def listed(name: str) -> tuple[float, ...]:
        if len(given[name]) != dim // 2:
            raise ValueError(f"its RoPE {name} has {len(given[name])} values, where {dim // 2} are needed")
        return tuple(map(float, given[name]))

    ones = (1.0,) * (dim // 2)
    if kind == "default":
        return Rope(dim, theta, listed("divisors") if "divisors" in given else ones), positions
    factor = float(given.get("factor", positions / original) if kind in ("yarn", "longrope") else given["factor"])
    if kind == "linear":
        return Rope(dim, theta, (factor,) * (dim // 2)), positions
    if kind == "dynamic":
        return Rope(dim, theta, ones, threshold=positions, growth=factor), int(positions * max(1, factor))
    if kind == "longrope":
        gain = given.get("attention_factor", math.sqrt(1 + math.log(max(1, factor)) / math.log(original)))
        return Rope(dim, theta, listed("short_factor"), gain, original, listed("long_factor")), positions
    if kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        turns = (original / (2 * math.pi * theta ** (2 * pair / dim)) for pair in range(dim // 2))
        return Rope(dim, theta, _mixed([(high - turn) / (high - low or 1e-9) for turn in turns], factor)), positions
    return _yarn(given, dim, theta, factor, original), max(positions, int(original * factor))


def _yarn(given: Mapping[str, Any], dim: int, theta: float, factor: float, original: int) -> Rope:
    def pair_that_turns(turns: float) -> float:
        return dim / 2 * math.log(original / (2 * math.pi * turns), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    first, last = pair_that_turns(given.get("beta_fast") or 32), pair_that_turns(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    divisors = _mixed([(pair - first) / (last - first or 1e-3) for pair in range(dim // 2)], factor)
    both = given.get("mscale") and given.get("mscale_all_dim")
    default_gain = gain(given["mscale"]) / gain(given["mscale_all_dim"]) if both else gain(1)
    return Rope(dim, theta, divisors, given.get("attention_factor", default_gain))


def _mixed(shares: list[float], factor: float) -> tuple[float, ...]:
    """Divisors for frequencies of which a share, cut to between 0 and 1, is slowed by `factor`."""
    return tuple(1 / (1 + min(1, max(0, share)) * (1 / factor - 1)) for share in shares)
