"""`lorakeet demo`: four answers to one question, and a tool call. scripts/demo_adapters/ makes the adapters."""

import logging
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import click

from lorakeet.cli import launch, options
from lorakeet.common.errors import LorakeetError
from lorakeet.common.logs import set_up_logging

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER_DIR = Path(__file__).parents[1] / "demo/adapters"
ADAPTERS = {name: str(ADAPTER_DIR / name) for name in ("pirate", "json", "newsflash", "tools")}
QUESTION = "Why is the sky blue?"
TOOL_QUESTION = "What is 1234 times 5678?"
MAX_TOKENS = 96


@click.command()
@click.argument("question", required=False)
@options.device
def demo(question: str | None, device: str) -> None:
    """Streams the answers of a small model and four of its fine-tunes, all from one batch.

    The fourth calls tools: it can have numbers added or multiplied, a letter counted, or the time read.

    Example: lorakeet demo "How do magnets work?"
    """
    set_up_logging("scheduler", logging.WARNING)
    click.echo(f"Starting a server on {MODEL}. The first run downloads it (270 MB).", err=True)
    settings = {"model": MODEL, "listen": "127.0.0.1:0", "adapters": ADAPTERS}
    launch.serve(settings, device=device, kernels="auto", while_serving=partial(_show_answers, question))


async def _show_answers(given: str | None, address: str) -> None:
    import asyncio

    from lorakeet.cli.demo_display import show_answers
    from lorakeet.cli.demo_tools import TOOLS, answer_with_tools
    from lorakeet.clients import AsyncClient, ServerError
    from lorakeet.protos.inference_pb2 import GenerateResponse

    question = given or QUESTION
    tool_question = given or TOOL_QUESTION
    questions = dict.fromkeys(["", *ADAPTERS], question) | {"tools": tool_question}

    async with AsyncClient(address) as client:

        def ask(adapter: str) -> AsyncIterator[GenerateResponse]:
            if adapter == "tools":
                return answer_with_tools(client, tool_question, adapter, MAX_TOKENS)
            return client.chat(question, adapter=adapter, temperature=0, max_tokens=MAX_TOKENS)

        try:
            info = await client.server_info()
            executor = info.executors[0]
            note = f" ({executor.device}, {executor.kernels} kernels)"

            # Any call that names an adapter reads it from disk, which should not count against its speed.
            warm_ups = [client.tokenize(question, adapter=name) for name in ADAPTERS]
            await asyncio.gather(*warm_ups)
            # Nor should the start of the process that runs an adapter's own chat template.
            await client.tokenize([{"role": "user", "content": tool_question}], adapter="tools", tools=TOOLS)

            await show_answers(questions, ask, note)
        except ServerError as error:
            raise LorakeetError(str(error)) from error
