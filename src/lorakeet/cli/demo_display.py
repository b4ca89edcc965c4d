"""The demo's answers: one below another within a terminal's height, or as plain lines in a pipe."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from lorakeet.cli.answers import COLOURS, Answer, Ask, fill, summary
from lorakeet.common.config import BASE_NAME
from lorakeet.common.errors import one_line

LABEL_WIDTH = 11
SPARE_LINES = 1  # for the shell's next prompt


async def show_answers(questions: Mapping[str, str], ask: Ask, note: str) -> None:
    """`questions` has each adapter's. Neighbours that have the same one share its heading."""
    answers = [Answer(adapter) for adapter in questions]
    console = Console()
    if not console.is_terminal:
        await fill(answers, ask)
        click.echo("\n".join(as_plain_lines(answers, questions, note)))
        return
    with Live(get_renderable=lambda: fitted(answers, questions, note, console), console=console, refresh_per_second=8):
        await fill(answers, ask)


def as_plain_lines(answers: Sequence[Answer], questions: Mapping[str, str], note: str) -> Iterator[str]:
    for answer, heading in zip(answers, _headings(answers, questions), strict=True):
        if heading:
            yield f"{heading}\n"
        yield f"{answer.adapter or BASE_NAME}: {one_line(answer.text)}\n"
    yield summary(answers) + note


def fitted(answers: Sequence[Answer], questions: Mapping[str, str], note: str, console: Console) -> Group:
    """The longest answers are cut short, if all of them do not fit."""
    headings = _headings(answers, questions)
    width = max(1, console.width - LABEL_WIDTH)
    paragraphs = [list(Text(one_line(answer.text)).wrap(console, width)) for answer in answers]
    other_lines = sum(map(bool, headings)) + len(answers) + 1  # An empty line follows each answer.
    _shorten(paragraphs, console.height - SPARE_LINES - other_lines, width)

    lines = []
    for answer, heading, paragraph, colour in zip(answers, headings, paragraphs, cycle(COLOURS), strict=False):
        if heading:
            lines.append(Text(heading, "bold"))
        for number, line in enumerate(paragraph):
            label = (answer.adapter or BASE_NAME) if number == 0 else ""
            lines.append(Text.assemble((label.ljust(LABEL_WIDTH), "bold"), line, style=colour))
        lines.append(Text())
    lines.append(Text(summary(answers) + note))
    for line in lines:
        line.truncate(console.width, overflow="ellipsis")
    return Group(*lines)


def _headings(answers: Sequence[Answer], questions: Mapping[str, str]) -> list[str]:
    asked = [questions[answer.adapter] for answer in answers]
    before = ["", *asked]
    return ["" if one == previous else f"> {one_line(one)}" for one, previous in zip(asked, before, strict=False)]


def _shorten(paragraphs: list[list[Text]], height: int, width: int) -> None:
    while sum(map(len, paragraphs)) > max(height, len(paragraphs)):
        longest = max(paragraphs, key=len)
        longest.pop()
        longest[-1].rstrip()
        longest[-1].truncate(width - 1)
        longest[-1].append("…")
