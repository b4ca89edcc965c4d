"""A quiet tenant behind a flood, two busy tenants weighted 3 to 1, and what one scheduler can stream.

Example: python -m scripts.bench.fairness
"""

import asyncio
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

import psutil
import uvloop

from lorakeet.cli.demo import MODEL
from lorakeet.clients import AsyncClient
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from scripts.bench.tenants import random_prompt
from scripts.server import Server

WEIGHTS = {"flood": 1, "quiet": 1, "heavy": 3, "light": 1}
FLOOD = 200  # requests
PROMPT_TOKENS = 64
OUTPUT_TOKENS = 16
QUIET_REQUESTS = 3
QUIET_PAUSE = 0.7  # seconds before each
STREAMS = 128  # at once, to measure the scheduler
STREAM_TOKENS = 48


def ask(client: AsyncClient, spec: ModelSpec) -> AsyncGenerator[pb.GenerateResponse]:
    prompt = random_prompt(spec, PROMPT_TOKENS)
    return client.generate(prompt, max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True)


async def count_messages(stream: AsyncGenerator[pb.GenerateResponse]) -> int:
    """Reads a stream to its end."""
    count = 0
    async for _ in stream:
        count += 1
    return count


async def seconds_to_first_token(stream: AsyncGenerator[pb.GenerateResponse]) -> float:
    """Reads a stream's first message, and cancels the rest."""
    sent = time.perf_counter()
    async with aclosing(stream):
        await anext(stream)
        return time.perf_counter() - sent


async def behind_a_flood(clients: dict[str, AsyncClient], spec: ModelSpec) -> None:
    started = time.perf_counter()
    flood_requests = [count_messages(ask(clients["flood"], spec)) for _ in range(FLOOD)]
    flood = asyncio.gather(*flood_requests)

    waits = []
    for _ in range(QUIET_REQUESTS):
        await asyncio.sleep(QUIET_PAUSE)
        waits.append(await seconds_to_first_token(ask(clients["quiet"], spec)))

    await flood
    flood_seconds = time.perf_counter() - started
    shares = ", ".join(f"{wait / flood_seconds:.1%}" for wait in waits)
    print(f"The flood took {flood_seconds:.1f} s. The quiet tenant's first tokens came after {shares} of that.")


async def weighted(clients: dict[str, AsyncClient], spec: ModelSpec) -> None:
    """Compares two tenants' tokens when the heavy one is half done, so that both still have requests waiting."""
    tokens: Counter[str] = Counter()
    half_done = asyncio.Event()

    async def count_tokens(tenant: str) -> None:
        async for response in ask(clients[tenant], spec):
            tokens[tenant] += len(response.token_ids)
            if tokens["heavy"] >= FLOOD * OUTPUT_TOKENS:
                half_done.set()

    tasks = []
    for _ in range(2 * FLOOD):
        tasks.append(asyncio.create_task(count_tokens("heavy")))
        tasks.append(asyncio.create_task(count_tokens("light")))
    await half_done.wait()
    print(f"Tokens at weight 3, over those at weight 1: {tokens['heavy'] / tokens['light']:.2f}")
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def compare_tenants(address: str, keys: dict[str, str]) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    clients = {tenant: AsyncClient(address, api_key=key) for tenant, key in keys.items()}
    for client in clients.values():
        await count_messages(ask(client, spec))  # Each is connected before timing starts.
    await behind_a_flood(clients, spec)
    await weighted(clients, spec)


async def saturation(server: Server) -> None:
    """Measures by the scheduler's own processor time, so that the executor and the client do not count."""
    scheduler = psutil.Process(server.process.pid)
    async with AsyncClient(server.address) as client:
        readers = []
        for index in range(STREAMS):
            stream = client.generate([100 + index], max_tokens=STREAM_TOKENS, temperature=0, ignore_eos=True)
            readers.append(count_messages(stream))
        before = processor_seconds(scheduler)
        counts = await asyncio.gather(*readers)
        seconds = processor_seconds(scheduler) - before
    print(f"Streamed messages for each second of the scheduler's time: {sum(counts) / seconds:.0f}")


def processor_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def write_key_file(path: Path, keys: dict[str, str]) -> None:
    with path.open("w") as file:
        for tenant, key in keys.items():
            file.write(f'[[keys]]\nkey = "{key}"\ntenant = "{tenant}"\nweight = {WEIGHTS[tenant]}\n')


def main() -> None:
    keys = {tenant: secrets.token_hex(16) for tenant in WEIGHTS}
    with tempfile.TemporaryDirectory() as folder:
        key_file = Path(folder, "keys.toml")
        write_key_file(key_file, keys)
        with Server(MODEL, "--api-keys", key_file) as server:
            uvloop.run(compare_tenants(server.address, keys))
    with Server(MODEL) as server:
        uvloop.run(saturation(server))


if __name__ == "__main__":
    main()
