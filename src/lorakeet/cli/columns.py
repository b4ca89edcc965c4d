"""Several adapters' answers, streamed side by side in a terminal."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from lorakeet.protos.inference_pb2 import GenerateResponse

COLOURS = ("default", "green", "cyan", "magenta", "yellow")


@dataclass
class Answer:
    adapter: str
    text: str = ""
    tokens: int = 0
    seconds: float = 0


async def stream_columns(
    adapters: Sequence[str], ask: Callable[[str], AsyncIterator[GenerateResponse]], title: str = "", note: str = ""
) -> list[Answer]:
    """An empty name is the base model."""
    answers, started = [Answer(name) for name in adapters], time.perf_counter()

    async def stream(answer: Answer) -> None:
        async for response in ask(answer.adapter):
            answer.text += response.text
            answer.tokens += len(response.token_ids)
            answer.seconds = time.perf_counter() - started

    with Live(get_renderable=lambda: _render(title, answers, note), console=Console(), refresh_per_second=8):
        tasks = [asyncio.create_task(stream(answer)) for answer in answers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    return answers


def _render(title: str, answers: list[Answer], note: str) -> Group:
    table = Table(title=Text(title, "bold") if title else None, show_footer=True, expand=True)
    for answer, colour in zip(answers, cycle(COLOURS)):
        rate = _rate(answer.tokens, answer.seconds)
        table.add_column(Text(answer.adapter or "base model"), rate, style=colour, ratio=1, overflow="fold")
    table.add_row(*(Text(answer.text) for answer in answers))
    tokens, seconds = sum(answer.tokens for answer in answers), max(answer.seconds for answer in answers)
    return Group(table, Text(f"{tokens} tokens in {seconds:.1f} s from one batch: {_rate(tokens, seconds)}{note}\n"))


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds if seconds else 0:.0f} tokens/s"
