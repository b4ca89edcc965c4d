"""Several adapters' answers, streamed side by side in a terminal."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from rich.box import SQUARE
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from lorakeet.protos.inference_pb2 import GenerateResponse

COLOURS = ("default", "green", "cyan", "magenta", "yellow")


@dataclass
class Answer:
    """As much of one adapter's answer as has arrived."""

    adapter: str
    text: str = ""
    tokens: int = 0
    seconds: float = 0  # from the start to its latest token


async def stream_columns(
    adapters: Sequence[str],
    ask: Callable[[str], AsyncIterator[GenerateResponse]],
    title: str = "",
    note: str = "",
    captions: Mapping[str, str] | None = None,
) -> list[Answer]:
    """Asks all the adapters at once, and shows each answer in a column as it grows. "" names the base model.

    An adapter that has one of the `captions` gets a wide box below the columns instead.
    """
    captions = captions or {}
    answers = [Answer(adapter) for adapter in adapters]
    started = time.perf_counter()

    async def stream(answer: Answer) -> None:
        async for response in ask(answer.adapter):
            answer.text += response.text
            answer.tokens += len(response.token_ids)
            answer.seconds = time.perf_counter() - started

    def render() -> Group:
        columns = [answer for answer in answers if answer.adapter not in captions]
        boxes = [_box(answer, captions[answer.adapter]) for answer in answers if answer.adapter in captions]
        return Group(_table(title, columns), *boxes, _summary(answers, note))

    with Live(get_renderable=render, console=Console(), refresh_per_second=8):
        tasks = [asyncio.create_task(stream(answer)) for answer in answers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    return answers


def _table(title: str, answers: list[Answer]) -> Table:
    # Everything is wrapped in Text, so that rich does not read square brackets in it as markup.
    table = Table(show_footer=True, expand=True)
    if title:
        table.title = Text(title, "bold")
    for answer, colour in zip(answers, cycle(COLOURS)):
        table.add_column(
            header=Text(answer.adapter or "base model"),
            footer=_rate(answer.tokens, answer.seconds),
            style=colour,
            ratio=1,
            overflow="fold",
        )
    cells = [Text(answer.text) for answer in answers]
    table.add_row(*cells)
    return table


def _box(answer: Answer, caption: str) -> Panel:
    body = Group(Text(caption, "bold"), Text(answer.text, COLOURS[-1]))
    return Panel(body, box=SQUARE, title=Text(answer.adapter, "bold"), title_align="left")


def _summary(answers: list[Answer], note: str) -> Text:
    tokens = sum(answer.tokens for answer in answers)
    seconds = max(answer.seconds for answer in answers)
    return Text(f"{tokens} tokens in {seconds:.1f} s from one batch: {_rate(tokens, seconds)}{note}\n")


def _rate(tokens: int, seconds: float) -> str:
    if not seconds:
        return "0 tokens/s"
    return f"{tokens / seconds:.0f} tokens/s"
