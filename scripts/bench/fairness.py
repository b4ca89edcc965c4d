"""A quiet tenant behind a flood, two busy tenants weighted 3 to 1, and what one scheduler can stream.

Example: python -m scripts.bench.fairness
"""

import asyncio
import secrets
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from lorakeet.cli.demo import MODEL
from lorakeet.clients import AsyncClient
from lorakeet.loading.spec import ModelSpec
from scripts.bench.tenants import random_prompt
from scripts.server import Server

WEIGHTS = {"flood": 1, "quiet": 1, "heavy": 3, "light": 1}
FLOOD, PROMPT, OUTPUT = 200, 64, 16
OPTIONS = {"max_tokens": OUTPUT, "temperature": 0, "ignore_eos": True}


async def ask(client: AsyncClient, spec: ModelSpec, times: list[float]) -> None:
    async for response in client.generate(random_prompt(spec, PROMPT), **OPTIONS):
        times += [time.perf_counter()] * len(response.token_ids)


async def behind_a_flood(clients: dict[str, AsyncClient], spec: ModelSpec) -> None:
    started, waits = time.perf_counter(), []
    flood = asyncio.gather(*(ask(clients["flood"], spec, []) for _ in range(FLOOD)))
    for _ in range(3):
        await asyncio.sleep(0.7)
        sent, times = time.perf_counter(), list[float]()
        asking = asyncio.create_task(ask(clients["quiet"], spec, times))
        while not times:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        waits.append(times[0] - sent)
        asking.cancel()
    await flood
    length = time.perf_counter() - started
    shares = ", ".join(f"{wait / length:.1%}" for wait in waits)
    print(f"The flood took {length:.1f} s. The quiet tenant's first tokens came after {shares} of that.")


async def weighted(clients: dict[str, AsyncClient], spec: ModelSpec) -> None:
    """Counted while both still have requests waiting."""
    times: dict[str, list[float]] = {"heavy": [], "light": []}
    asking = [asyncio.create_task(ask(clients[name], spec, times[name])) for _ in range(2 * FLOOD) for name in times]
    while len(times["heavy"]) < FLOOD * OUTPUT:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    print(f"Tokens at weight 3, over those at weight 1: {len(times['heavy']) / len(times['light']):.2f}")
    for task in asking:
        task.cancel()
    await asyncio.wait(asking)


async def compare(address: str, keys: dict[str, str]) -> None:
    spec, clients = ModelSpec.from_pretrained(MODEL), {name: AsyncClient(address, api_key=keys[name]) for name in keys}
    for client in clients.values():
        await ask(client, spec, [])
    await behind_a_flood(clients, spec)
    await weighted(clients, spec)


async def saturation(server: Server) -> None:
    """By the scheduler's own processor time, so the executor and the client do not count."""

    async def stream(client: AsyncClient, token: int) -> int:
        return len([_ async for _ in client.generate([token], **OPTIONS | {"max_tokens": 48})])

    scheduler = psutil.Process(server.process.pid)
    async with AsyncClient(server.address) as client:
        before = sum(scheduler.cpu_times()[:2])
        messages = sum(await asyncio.gather(*(stream(client, 100 + index) for index in range(128))))
        seconds = sum(scheduler.cpu_times()[:2]) - before
    print(f"Streamed messages for each second of the scheduler's time: {messages / seconds:.0f}")


def main() -> None:
    keys = {name: secrets.token_hex(16) for name in WEIGHTS}
    with tempfile.TemporaryDirectory() as folder:
        tables = (f'[[keys]]\nkey = "{keys[name]}"\ntenant = "{name}"\nweight = {WEIGHTS[name]}\n' for name in keys)
        (file := Path(folder, "keys.toml")).write_text("".join(tables))
        with Server(MODEL, "--api-keys", file) as server:
            uvloop.run(compare(server.address, keys))
    with Server(MODEL) as server:
        uvloop.run(saturation(server))


if __name__ == "__main__":
    main()
