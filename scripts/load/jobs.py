"""The requests of a load test: drawn at random, or read from a trace."""

import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from lorakeet.common.text_files import read_text_file

TRACE_FIELDS = {"prompt": str, "prompt_tokens": int, "output_tokens": int, "adapter": str, "at": int | float}

Lengths = Callable[[random.Random], int]
"""Draws a length, in tokens."""


@dataclass
class Job:
    """One request to be sent."""

    prompt: str | list[int]
    output_tokens: int
    adapter: str = ""
    at: float | None = None  # In an open loop, it is sent this many seconds after the start.


@dataclass(frozen=True)
class Traffic:
    """The distributions from which a job draws whatever a trace leaves open."""

    adapters: Sequence[str]  # the most popular first
    zipf: float
    prompt_tokens: Lengths
    output_tokens: Lengths
    vocab_size: int
    rate: float | None  # arrivals a second, or None for a closed loop

    def make_jobs(self, entries: Sequence[Mapping[str, Any]], rng: random.Random) -> list[Job]:
        """Makes one job for each entry of a trace. An empty entry gives a wholly random job."""
        popularity = zipf_weights(len(self.adapters), self.zipf)
        drawn_adapters = rng.choices(self.adapters, popularity, k=len(entries))

        jobs = []
        arrival = 0.0
        for entry, drawn_adapter in zip(entries, drawn_adapters, strict=True):
            prompt_tokens = entry.get("prompt_tokens", self.prompt_tokens(rng))
            drawn_prompt = rng.choices(range(self.vocab_size), k=prompt_tokens)
            at = entry.get("at")
            if self.rate:
                arrival += rng.expovariate(self.rate)
                at = entry.get("at", arrival)
            job = Job(
                prompt=entry.get("prompt", drawn_prompt),
                output_tokens=entry.get("output_tokens", self.output_tokens(rng)),
                adapter=entry.get("adapter", drawn_adapter),
                at=at,
            )
            jobs.append(job)
        return jobs


def zipf_weights(count: int, exponent: float) -> list[float]:
    return [1 / rank**exponent for rank in range(1, count + 1)]


def parse_lengths(text: str) -> Lengths:
    """Parses the value of --prompt-tokens or --output-tokens."""
    match text.split(":"):
        case [fixed] if int(fixed) > 0:
            return lambda _rng: int(fixed)
        case [low, high] if 0 < int(low) <= int(high):
            return lambda rng: rng.randint(int(low), int(high))
        case ["lognormal", median, sigma] if float(median) >= 1 and float(sigma) >= 0:
            return _lognormal_lengths(float(median), float(sigma))
    raise ValueError(f"{text!r} is not N, LOW:HIGH or lognormal:MEDIAN:SIGMA")


def _lognormal_lengths(median: float, sigma: float) -> Lengths:
    def draw(rng: random.Random) -> int:
        length = rng.lognormvariate(math.log(median), sigma)
        return max(1, round(length))

    return draw


def read_trace(path: Path) -> list[dict[str, Any]]:
    entries = []
    for number, line in enumerate(read_text_file(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            entries.append(_parse_entry(line))
        except (ValueError, AttributeError) as error:
            raise click.ClickException(f"{path}, line {number}: {error}") from error

    timed_count = sum(1 for entry in entries if "at" in entry)
    if not entries or 0 < timed_count < len(entries):
        raise click.ClickException(f"{path} needs at least one line, and `at` in every line or in none")
    return entries


def _parse_entry(line: str) -> dict[str, Any]:
    entry = json.loads(line)
    for name, value in entry.items():
        is_known = name in TRACE_FIELDS and isinstance(value, TRACE_FIELDS[name])
        is_negative = isinstance(value, int | float) and value < 0
        if not is_known or is_negative:
            raise ValueError(f"{name}={value!r} is not a field of a trace, or not a value for it")
    return entry
