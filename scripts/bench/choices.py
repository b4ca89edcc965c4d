"""An option that chooses some of a benchmark's parts."""

from collections.abc import Callable, Collection
from typing import Any

import click


def names_option(flag: str, known: Collection[str], may_be_empty: bool = False) -> Callable[[Any], Any]:
    """Its value is a list of names, which by default has all that are known."""

    def parse(_context: click.Context, _parameter: click.Parameter, text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        unknown = set(names) - set(known)
        if unknown:
            raise click.BadParameter(f"{sorted(unknown)}: the choices are {list(known)}")
        if not names and not may_be_empty:
            raise click.BadParameter(f"name at least one of {list(known)}")
        return list(dict.fromkeys(names))

    meaning = "With commas, or empty." if may_be_empty else "With commas."
    return click.option(flag, default=",".join(known), callback=parse, help=meaning)
