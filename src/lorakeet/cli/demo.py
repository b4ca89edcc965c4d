"""`lorakeet demo`: one question, four answers. scripts/demo_adapters/ makes the adapters."""

import asyncio
from pathlib import Path

from lorakeet.cli.columns import stream_columns
from lorakeet.clients import AsyncClient, ServerError
from lorakeet.common.errors import LorakeetError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = {name: str(Path(__file__).parents[1] / "demo/adapters" / name) for name in ("pirate", "json", "newsflash")}
MAX_TOKENS = 96


async def show(question: str, address: str) -> None:
    async with AsyncClient(address) as client:
        try:
            executor = (await client.server_info()).executors[0]
            await asyncio.gather(*(client.tokenize(question, adapter=name) for name in ADAPTERS))  # Reads them in.
            await stream_columns(
                ["", *ADAPTERS],
                lambda name: client.chat(question, adapter=name, temperature=0, max_tokens=MAX_TOKENS),
                title=question,
                note=f" ({executor.device}, {executor.kernels} kernels)",
            )
        except ServerError as error:
            raise LorakeetError(str(error)) from error
