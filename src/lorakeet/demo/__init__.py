"""`lorakeet demo`: one question, four answers. scripts/demo_adapters/ makes the adapters."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from lorakeet.clients import AsyncClient, ServerError
from lorakeet.errors import LorakeetError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = {name: str(Path(__file__).parent / "adapters" / name) for name in ("pirate", "json", "newsflash")}
COLOURS = ("white", "green", "cyan", "magenta")
MAX_TOKENS = 96


@dataclass
class Answer:
    adapter: str
    text: str = ""
    tokens: int = 0
    seconds: float = 0

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0


async def show(question: str, address: str) -> None:
    answers = [Answer(name) for name in ("", *ADAPTERS)]
    async with AsyncClient(address) as client:
        executor = (await client.server_info()).executors[0]
        where = f"{executor.device}, {executor.kernels} kernels"

        async def stream(answer: Answer) -> None:
            async for response in client.chat(question, adapter=answer.adapter, temperature=0, max_tokens=MAX_TOKENS):
                answer.text += response.text
                answer.tokens += len(response.token_ids)
                answer.seconds = time.perf_counter() - started

        try:
            await asyncio.gather(*(client.tokenize(question, adapter=name) for name in ADAPTERS))  # Reads them in.
            with Live(
                get_renderable=lambda: _render(question, answers, where), console=Console(), refresh_per_second=8
            ):
                started = time.perf_counter()
                await asyncio.gather(*map(stream, answers))
        except ServerError as error:
            raise LorakeetError(str(error)) from error


def _render(question: str, answers: list[Answer], where: str) -> Group:
    table = Table(title=Text(question, "bold"), show_footer=True, expand=True)
    for answer, colour in zip(answers, COLOURS, strict=True):
        table.add_column(
            answer.adapter or "base model", f"{answer.rate:.0f} tokens/s", style=colour, ratio=1, overflow="fold"
        )
    table.add_row(*(Text(answer.text) for answer in answers))
    total = Answer(
        "", tokens=sum(answer.tokens for answer in answers), seconds=max(answer.seconds for answer in answers)
    )
    return Group(
        table,
        Text(f"{total.tokens} tokens in {total.seconds:.1f} s from one batch: {total.rate:.0f} tokens/s ({where})\n"),
    )
