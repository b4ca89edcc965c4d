"""Kills the servers and executors of a fleet of three, and crashes its database, under streams, uploads and splits.

It fails if a stream differs from an undisturbed server's answer, or if an acknowledged version is lost.
It needs PostgreSQL's programs and SeaweedFS's `weed`.

Example: python -m scripts.soak_fleet --kills 200
"""

import asyncio
import os
import random
import signal
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from lorakeet.clients import AsyncClient, UnavailableError
from lorakeet.clients.messages import whole_answer
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from scripts.backing import S3, Postgres, free_ports
from scripts.bench.shapes import TOY, write_model
from scripts.bench.tenants import write_adapters
from scripts.server import Server

SERVERS = 3
NAMES = [f"n{index}" for index in range(8)]
SOURCES = 12  # adapters on disk, any of which may be uploaded under any name
STREAMS = 6  # at each kill
KILLS_PER_DATABASE_CRASH = 10
DATABASE_DOWN_SECONDS = 2
CHANGE_SECONDS = 1
MEMORY = ("--kv-memory", "16MiB", "--adapter-memory", "16MiB", "--adapter-host-memory", "16MiB")
FLAGS = (*MEMORY, "--keep-versions", 1000, "--keep-unused-files", 10)
KINDS_OF_REQUEST: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"min_tokens": 60, "stop": ["ing", "s t"]},
    {"regex": "([a-z]{2,8} ){90}"},
]


class Member:
    """One of the fleet's servers, which comes back at the same address."""

    def __init__(self, model: Path, state: Path, port: int, variables: dict[str, str]) -> None:
        self.address = f"127.0.0.1:{port}"
        self.recovery: asyncio.Task[None] | None = None
        self._arguments = model, *FLAGS, "--listen", self.address, "--state-dir", state
        self._environment = os.environ | variables
        self._server: Server | None = None

    @property
    def is_up(self) -> bool:
        return self.recovery is None or self.recovery.done()

    async def start(self) -> None:
        while self._server is None:
            try:
                self._server = await asyncio.to_thread(Server, *self._arguments, env=self._environment)
            except RuntimeError as error:
                if "the registry's database" not in str(error):  # It does not start without that.
                    raise

    def kill(self) -> None:
        assert self._server is not None
        with self._server as server:
            server.process.kill()
            self._server = None
            log = server.log
        assert "Traceback" not in log, log[log.index("Traceback") :][:3000]

    def close(self) -> None:
        if self._server is not None:
            self.kill()

    async def describe(self) -> pb.GetServerInfoResponse:
        async with AsyncClient(self.address) as client:
            return await client.server_info()

    async def wait_for_new_executor(self, old_pid: int) -> None:
        while {executor.pid for executor in (await self.describe()).executors} <= {old_pid}:  # noqa: ASYNC110
            await asyncio.sleep(0.2)


class Soak:
    def __init__(self, members: list[Member], client: AsyncClient, witness: AsyncClient, adapters: Path) -> None:
        """The `witness` is a server that is never disturbed, with each source adapter under its folder's name."""
        self.counts: Counter[str] = Counter()
        self._members = members
        self._client = client
        self._witness = witness
        self._adapters = adapters
        self._rng = random.Random(0)
        self._source_by_digest: dict[str, str] = {}
        self._acknowledged: dict[str, dict[int, str]] = {name: {} for name in NAMES}  # digests, by number

    async def run(self, kills: int, postgres: Postgres) -> None:
        for index in range(SOURCES):
            answer = await self._witness.complete([1], adapter=f"a{index}", max_tokens=1)
            self._source_by_digest[answer.adapter_digests[0]] = f"a{index}"
        for name in NAMES:
            await self._upload(name)
        async with asyncio.TaskGroup() as group:
            changes = group.create_task(self._keep_changing())
            for kill in range(1, kills + 1):
                await self._kill_under_streams(group, postgres if kill % KILLS_PER_DATABASE_CRASH == 0 else None)
                click.echo(f"\r{dict(self.counts)}", nl=False, err=True)
            changes.cancel()
        await self._check_versions()

    # Changes

    async def _keep_changing(self) -> None:
        while True:
            await asyncio.sleep(CHANGE_SECONDS)
            name = self._rng.choice(NAMES)
            try:
                await asyncio.gather(self._upload(name), self._upload(name))
                newest = sorted(self._acknowledged[name])[-3:]
                await self._client.split_adapter(name, dict.fromkeys(newest, 1.0))
                self.counts["splits"] += 1
            except UnavailableError:
                self.counts["refused changes"] += 1

    async def _upload(self, name: str) -> None:
        adapter = await self._client.upload_adapter(name, self._adapters / f"a{self._rng.randrange(SOURCES)}")
        assert adapter.version not in self._acknowledged[name], "two uploads got one version"
        self._acknowledged[name][adapter.version] = adapter.digest
        self.counts["uploads"] += 1

    async def _check_versions(self) -> None:
        for member in self._members:
            async with AsyncClient(member.address) as client:
                for name, digests in self._acknowledged.items():
                    for number, digest in digests.items():
                        answer = await client.complete([1], adapter=f"{name}@{number}", max_tokens=1)
                        assert answer.adapter_digests == [digest], "an acknowledged version has changed"

    # Streams and kills

    async def _kill_under_streams(self, group: asyncio.TaskGroup, postgres: Postgres | None) -> None:
        """Kills whichever server is busiest, or its executor. Two may be down at once."""
        while sum(member.is_up for member in self._members) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        first_tokens = [asyncio.Event() for _ in range(STREAMS)]
        streams = [group.create_task(self._stream(event)) for event in first_tokens]
        await asyncio.wait([group.create_task(event.wait()) for event in first_tokens], timeout=0.3)

        states = {member: await member.describe() for member in self._members if member.is_up}
        victim = max(states, key=lambda member: states[member].running_requests)
        self.counts["interrupted streams"] += states[victim].running_requests
        if self._rng.random() < 0.5:
            victim.kill()
            victim.recovery = group.create_task(victim.start())
            self.counts["killed servers"] += 1
        else:
            (executor,) = states[victim].executors
            os.kill(executor.pid, signal.SIGKILL)
            victim.recovery = group.create_task(victim.wait_for_new_executor(executor.pid))
            self.counts["killed executors"] += 1
        if postgres:
            await asyncio.to_thread(postgres.crash)
            await asyncio.sleep(DATABASE_DOWN_SECONDS)
            await asyncio.to_thread(postgres.start)
            self.counts["database crashes"] += 1
        await asyncio.wait(streams)

    async def _stream(self, first_token: asyncio.Event) -> None:
        prompt = [self._rng.randrange(100, 40_000) for _ in range(self._rng.choice((1, 20, 90)))]
        options = self._rng.choice(KINDS_OF_REQUEST) | {"max_tokens": 150, "ignore_eos": True}
        responses = []
        try:
            async for response in self._client.generate(prompt, adapter=self._rng.choice(NAMES), **options):
                responses.append(response)
                first_token.set()
        except UnavailableError:
            if responses:
                raise
            self.counts["streams refused before their start"] += 1
            return
        finally:
            first_token.set()

        answer = whole_answer(responses)
        source = self._source_by_digest[answer.adapter_digests[0]]
        expected = await self._witness.complete(prompt, adapter=source, seed=answer.header.seed, **options)
        for field in ("token_ids", "text", "finish_reason"):
            assert getattr(answer, field) == getattr(expected, field), f"a stream's {field} differ, with {options}"
        self.counts["streams"] += 1


async def soak(members: list[Member], witness: Server, adapters: Path, postgres: Postgres, kills: int) -> None:
    await asyncio.gather(*(member.start() for member in members))
    addresses = [member.address for member in members]
    async with AsyncClient(addresses, timeout=300) as client, AsyncClient(witness.address) as witness_client:
        run = Soak(members, client, witness_client, adapters)
        await run.run(kills, postgres)
    print(f"\n{dict(run.counts)}. No stream differed, and every server has every acknowledged version.")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--kills", type=click.IntRange(1, 2000), default=200)
def main(kills: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # Four servers share the machine.
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(Postgres())
        s3 = stack.enter_context(S3())
        model = write_model(TOY, home / "model")
        adapters = write_adapters(ModelSpec.from_pretrained(model), home / "adapters", SOURCES, ranks=(4, 8, 16))
        witness = stack.enter_context(Server(model, *MEMORY, "--adapter-dir", adapters))

        variables = s3.variables() | {"LORAKEET_REGISTRY": postgres.url, "LORAKEET_ADAPTER_STORE": s3.new_store()}
        members = [Member(model, home / str(port), port, variables) for port in free_ports(SERVERS)]
        for member in members:
            stack.callback(member.close)
        asyncio.run(soak(members, witness, adapters, postgres, kills))


if __name__ == "__main__":
    main()
