"""Runs the demo, and saves its last frame at 80 by 24 as the README's picture.

Example: python -m scripts.draw_demo docs/demo.svg
"""

import io
import os
import subprocess
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from scripts.server import LORAKEET

WIDTH = 80
HEIGHT = 24
ERASE_LINE = "\x1b[2K"  # Each frame begins by erasing the one before.


@click.command(help=__doc__)
@click.argument("picture", type=click.Path(dir_okay=False, path_type=Path))
def main(picture: Path) -> None:
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(WIDTH), "LINES": str(HEIGHT)}
    done = subprocess.run([*LORAKEET, "demo"], env=os.environ | terminal, stdout=subprocess.PIPE, text=True, check=True)
    _, _, last_frame = done.stdout.rpartition(ERASE_LINE)
    console = Console(file=io.StringIO(), record=True, width=WIDTH)
    console.print(Text.from_ansi(last_frame.rstrip()))
    console.save_svg(str(picture), title="lorakeet demo")


if __name__ == "__main__":
    main()
