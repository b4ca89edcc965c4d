"""Several adapters' answers, as they arrive together."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2 import GenerateResponse

COLOURS = ("default", "green", "cyan", "magenta", "yellow")

Ask = Callable[[str], AsyncIterator["GenerateResponse"]]


@dataclass
class Answer:
    """As much of one adapter's answer as has arrived. An empty name is the base model's."""

    adapter: str
    text: str = ""
    tokens: int = 0
    seconds: float = 0  # from the start to its latest token


async def fill(answers: Sequence[Answer], ask: Ask) -> None:
    """Asks all the adapters at once. If one fails, the others are cancelled."""
    started = time.perf_counter()

    async def stream(answer: Answer) -> None:
        async for response in ask(answer.adapter):
            answer.text += response.text
            answer.tokens += len(response.token_ids)
            answer.seconds = time.perf_counter() - started

    tasks = [asyncio.create_task(stream(answer)) for answer in answers]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def summary(answers: Sequence[Answer]) -> str:
    tokens = sum(answer.tokens for answer in answers)
    seconds = max(answer.seconds for answer in answers)
    return f"{tokens} tokens in {seconds:.1f} s from one batch: {rate(tokens, seconds)}"


def rate(tokens: int, seconds: float) -> str:
    if not seconds:
        return "0 tokens/s"
    return f"{tokens / seconds:.0f} tokens/s"
