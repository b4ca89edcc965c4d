"""A quiet tenant's first tokens behind another tenant's burst of calls, and how the burst's calls end.

It starts a server of its own on loopback. Example: python -m scripts.bench.burst --model ./tiny --calls 4000
"""

import asyncio
import json
import multiprocessing
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import grpc
import psutil
import uvloop

from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub
from scripts.server import Process, Server

TENANTS = ("flood", "quiet")
PROMPT = "Hello there"
DEADLINE = 120  # seconds, for each call
QUIET_PAUSE = 0.05  # seconds between the quiet tenant's calls
# Channels of one process would otherwise share a connection.
CHANNEL_OPTIONS = (("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0))

Ask = Callable[[], Awaitable[str]]  # makes one call, and returns its status


@dataclass(frozen=True)
class Target:
    address: str
    model: str
    keys: dict[str, str]  # by tenant; empty for a server without keys
    is_gateway: bool
    tokens: dict[str, int]  # by tenant: how many each call asks for

    def connect(self, tenant: str) -> Ask:
        if self.is_gateway:
            return partial(self._ask_gateway, tenant)
        channel = grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS)
        return partial(self._ask_server, channel, InferenceServiceStub(channel), tenant)

    async def _ask_server(self, _: grpc.aio.Channel, stub: InferenceServiceStub, tenant: str) -> str:
        stopping = pb.Stopping(max_tokens=self.tokens[tenant], ignore_eos=True)
        request = pb.GenerateRequest(prompt={"text": PROMPT}, stopping=stopping, tenant=tenant)
        metadata = [("authorization", f"Bearer {self.keys[tenant]}")] if self.keys else []
        try:
            async for _response in stub.Generate(request, metadata=metadata, timeout=DEADLINE):
                pass
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"

    async def _ask_gateway(self, tenant: str) -> str:
        """Writes the request by hand, since an HTTP library would be slower than the gateway."""
        body = json.dumps({"model": self.model, "prompt": PROMPT, "max_tokens": self.tokens[tenant], "user": tenant})
        head = [
            "POST /v1/completions HTTP/1.1",
            f"Host: {self.address}",
            f"Authorization: Bearer {self.keys.get(tenant, 'none')}",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            "Connection: close",
        ]
        host, _, port = self.address.rpartition(":")
        try:
            async with asyncio.timeout(DEADLINE):
                reader, writer = await asyncio.open_connection(host, port)
                writer.write("\r\n".join([*head, "", body]).encode())
                reply = await reader.read()
                writer.close()
        except OSError as error:
            return type(error).__name__
        status_line, _, _ = reply.decode().partition("\r\n")
        return status_line


async def send_burst(target: Target, calls: int, connections: int) -> Counter[str]:
    askers = [target.connect("flood") for _ in range(connections)]
    burst = [askers[index % connections]() for index in range(calls)]
    return Counter(await asyncio.gather(*burst))


def run_burst(target: Target, calls: int, connections: int) -> Counter[str]:
    return uvloop.run(send_burst(target, calls, connections))


async def measure(target: Target, calls: int, connections: int) -> None:
    """Sends the burst from another process, or the quiet tenant's calls would wait behind it in this one."""
    loop = asyncio.get_running_loop()
    ask = target.connect("quiet")
    await ask()
    waits = []
    quiet_statuses: Counter[str] = Counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender:
        await loop.run_in_executor(sender, run_burst, target, 1, 1)  # It does its imports before timing starts.
        started = time.perf_counter()
        burst = loop.run_in_executor(sender, run_burst, target, calls, connections)
        while not burst.done():
            sent = time.perf_counter()
            quiet_statuses[await ask()] += 1
            waits.append(time.perf_counter() - sent)
            await asyncio.sleep(QUIET_PAUSE)
        print(f"The burst took {time.perf_counter() - started:.1f} s, and ended {dict(burst.result())}.")
    print(f"The quiet tenant's longest wait was {max(waits):.2f} s, and its calls ended {dict(quiet_statuses)}.")


def write_key_file(path: Path, keys: dict[str, str]) -> None:
    path.write_text("".join(f'[[keys]]\nkey = "{key}"\ntenant = "{tenant}"\n' for tenant, key in keys.items()))


@click.command(help=__doc__)
@click.option("--model", required=True)
@click.option("--calls", type=click.IntRange(1, 50_000), default=4000, show_default=True)
@click.option("--connections", type=click.IntRange(1, 256), default=1, show_default=True, help="Of the gRPC burst.")
@click.option("--tokens", type=click.IntRange(1, 256), default=1, show_default=True, help="For each call of the burst.")
@click.option("--no-keys", is_flag=True, help="Each call names its own tenant.")
@click.option("--gateway", is_flag=True, help="Both tenants use HTTP, with a connection for each call.")
def main(model: str, calls: int, connections: int, tokens: int, no_keys: bool, gateway: bool) -> None:
    with ExitStack() as stack:
        keys = {}
        flags: list[object] = []
        if not no_keys:
            keys = {tenant: secrets.token_hex(16) for tenant in TENANTS}
            key_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys.toml")
            write_key_file(key_file, keys)
            flags = ["--api-keys", key_file]
        server = stack.enter_context(Server(model, *flags))
        address = server.address
        if gateway:
            front = stack.enter_context(Process("gateway", "--server", address, "--listen", "127.0.0.1:0"))
            address = front.wait_for(r"http://(127\.0\.0\.1:\d+)")[1]

        scheduler = psutil.Process(server.process.pid)
        before = scheduler.cpu_times()
        target = Target(address, model, keys, gateway, tokens={"flood": tokens, "quiet": 1})
        uvloop.run(measure(target, calls, connections))
        after = scheduler.cpu_times()
        seconds = after.user + after.system - before.user - before.system
        print(f"The scheduler used {seconds:.1f} s of processor time.")


if __name__ == "__main__":
    main()
