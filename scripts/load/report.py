"""Sums up a load test: as JSON, as a table and as a plot."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from scripts.load.sending import Outcome, Run

PERCENTILES = (50, 90, 99)
ADAPTERS_SHOWN = 10


def make_report(run: Run) -> dict[str, Any]:
    """Returns the figures of the whole run and of each adapter, as --json writes them."""
    by_adapter: dict[str, list[Outcome]] = {}
    for outcome in run.outcomes:
        by_adapter.setdefault(outcome.adapter, []).append(outcome)
    return {
        "seconds": run.seconds,
        "overall": _summarize(run.outcomes, run.seconds),
        "by_adapter": {name: _summarize(by_adapter[name], run.seconds) for name in sorted(by_adapter)},
    }


def print_report(report: dict[str, Any]) -> None:
    """Prints the whole run's figures, and those of the busiest adapters."""
    ranks = "/".join(str(rank) for rank in PERCENTILES)
    table = Table(
        "adapter", "requests", "tokens/s", f"first token ms, p{ranks}", f"between tokens ms, p{ranks}", "errors"
    )
    _add_row(table, "all", report["overall"])
    summaries = report["by_adapter"]
    busiest_first = sorted(summaries, key=lambda name: summaries[name]["requests"], reverse=True)
    for name in busiest_first[:ADAPTERS_SHOWN]:
        _add_row(table, name, summaries[name])
    Console().print(table)


def draw_latencies(outcomes: Sequence[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    series = {"Time to first token": _first_tokens(outcomes), "Time between tokens": _gaps(outcomes)}
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, seconds) in zip(figure.subplots(1, 2), series.items(), strict=True):
        if seconds:
            axes.ecdf(1000 * np.array(seconds))
        axes.set(title=title, xlabel="milliseconds", ylabel="share at or below")
    figure.savefig(path)


def _summarize(outcomes: Sequence[Outcome], seconds: float) -> dict[str, Any]:
    tokens = sum(outcome.tokens for outcome in outcomes)
    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    return {
        "requests": len(outcomes),
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "first_token_ms": _percentiles_ms(_first_tokens(outcomes)),
        "between_tokens_ms": _percentiles_ms(_gaps(outcomes)),
        "errors": dict(errors),
    }


def _first_tokens(outcomes: Sequence[Outcome]) -> list[float]:
    return [outcome.first_token for outcome in outcomes if outcome.first_token is not None]


def _gaps(outcomes: Sequence[Outcome]) -> list[float]:
    return [gap for outcome in outcomes for gap in outcome.gaps]


def _percentiles_ms(seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in PERCENTILES}


def _add_row(table: Table, name: str, summary: dict[str, Any]) -> None:
    table.add_row(
        Text(name),
        str(summary["requests"]),
        f"{summary['tokens_per_second']:.1f}",
        " / ".join(f"{ms:.0f}" for ms in summary["first_token_ms"].values()),
        " / ".join(f"{ms:.0f}" for ms in summary["between_tokens_ms"].values()),
        ", ".join(f"{status} {count}" for status, count in summary["errors"].items()),
    )
