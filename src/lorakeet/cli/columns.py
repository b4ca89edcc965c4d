"""Several adapters' answers, streamed side by side in a terminal."""

from collections.abc import Sequence
from itertools import cycle

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from lorakeet.cli.answers import COLOURS, Answer, Ask, fill, rate, summary


async def stream_columns(adapters: Sequence[str], ask: Ask) -> list[Answer]:
    """Asks all the adapters at once, and shows each answer in a column as it grows."""
    answers = [Answer(adapter) for adapter in adapters]

    def render() -> Group:
        return Group(_table(answers), Text(f"{summary(answers)}\n"))

    with Live(get_renderable=render, console=Console(), refresh_per_second=8):
        await fill(answers, ask)
    return answers


def _table(answers: list[Answer]) -> Table:
    # Everything is wrapped in Text, so that rich does not read square brackets in it as markup.
    table = Table(show_footer=True, expand=True)
    for answer, colour in zip(answers, cycle(COLOURS)):
        table.add_column(
            header=Text(answer.adapter or "base model"),
            footer=rate(answer.tokens, answer.seconds),
            style=colour,
            ratio=1,
            overflow="fold",
        )
    cells = [Text(answer.text) for answer in answers]
    table.add_row(*cells)
    return table
