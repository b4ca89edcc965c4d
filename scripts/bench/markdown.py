"""Prints a benchmark's figures in the form that docs/performance.md holds them."""

from collections.abc import Iterable, Sequence


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(_line(columns))
    print("|---" * len(columns) + "|")
    for row in rows:
        print(_line(row))


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
