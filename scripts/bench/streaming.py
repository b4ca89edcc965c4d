"""How many tokens a scheduler streams for each second of its processor time, and how evenly.

The scheduler, gRPC and the tokenizer are real. The executor is a stand-in that only takes an assumed time for a step.
Each stream makes one call after another, on loopback. Example: python -m scripts.bench.streaming --seconds 20
"""

import asyncio
import gc
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import click
import grpc
import numpy as np
import psutil
import torch
import uvloop
from safetensors.torch import save_file
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lorakeet.link.plan import Capacity
from lorakeet.loading.config import describe
from lorakeet.loading.identity import identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub
from scripts.bench.stand_in import run_stand_in
from scripts.bench.tenants import write_adapters
from scripts.server import Process

TOKENIZER = "openai-community/gpt2"
DTYPE = "bfloat16"
PROMPT_WORDS = 64
CONTEXT = 2048
PAGE_TOKENS = 16
WARM_UP_SECONDS = 1.0  # after every stream has had a token
START_TIMEOUT = 120  # seconds


@dataclass(frozen=True)
class Workload:
    streams: int
    adapters: int
    mean_tokens: int
    stops: Sequence[str]
    words: Sequence[str]

    def request(self, stream: int, rng: random.Random) -> pb.GenerateRequest:
        start = rng.randrange(len(self.words) - PROMPT_WORDS)
        prompt = pb.Prompt(text=" ".join(self.words[start : start + PROMPT_WORDS]))
        # Lengths differ, so that calls end and start all the time.
        max_tokens = round(self.mean_tokens * rng.uniform(0.5, 1.5))
        stopping = pb.Stopping(max_tokens=max_tokens, stop=self.stops)
        return pb.GenerateRequest(prompt=prompt, adapter=f"a{stream % self.adapters}", stopping=stopping)


@dataclass
class Tally:
    """What the client has received."""

    tokens: int = 0
    characters: int = 0
    messages: int = 0
    calls: int = 0  # that have ended
    gaps: list[float] = field(default_factory=list)  # seconds between two messages of one call


class Streams:
    def __init__(self, channel: grpc.aio.Channel, workload: Workload) -> None:
        self.tally = Tally()
        self.all_started = asyncio.Event()
        self._stub = InferenceServiceStub(channel)
        self._workload = workload
        self._unstarted = set(range(workload.streams))

    async def keep_calling(self, stream: int) -> None:
        rng = random.Random(stream)
        while True:
            await self._call(stream, self._workload.request(stream, rng))
            self.tally.calls += 1

    async def _call(self, stream: int, request: pb.GenerateRequest) -> None:
        last_arrival = None
        async for response in self._stub.Generate(request):
            now = time.perf_counter()
            self.tally.messages += 1
            self.tally.tokens += len(response.token_ids)
            self.tally.characters += len(response.text)
            if last_arrival is None:
                self._note_start(stream)
            else:
                self.tally.gaps.append(now - last_arrival)
            last_arrival = now

    def _note_start(self, stream: int) -> None:
        self._unstarted.discard(stream)
        if not self._unstarted:
            self.all_started.set()


async def measure(address: str, scheduler: psutil.Process, workload: Workload, seconds: float) -> None:
    channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    async with channel, asyncio.TaskGroup() as group:
        streams = Streams(channel, workload)
        callers = [group.create_task(streams.keep_calling(stream)) for stream in range(workload.streams)]
        await asyncio.wait_for(streams.all_started.wait(), START_TIMEOUT)
        await asyncio.sleep(WARM_UP_SECONDS)

        streams.tally = Tally()
        started = time.perf_counter()
        used_before = processor_seconds(scheduler)
        await asyncio.sleep(seconds)
        report(streams.tally, time.perf_counter() - started, processor_seconds(scheduler) - used_before)
        for caller in callers:
            caller.cancel()


def processor_seconds(process: psutil.Process) -> float:
    """Counts all of its threads, gRPC's too, and their time in the kernel."""
    times = process.cpu_times()
    return times.user + times.system


def report(tally: Tally, seconds: float, scheduler_seconds: float) -> None:
    median, p99, longest = 1000 * np.percentile(tally.gaps, [50, 99, 100])
    print(f"Tokens for each second of the scheduler's time: {tally.tokens / scheduler_seconds:,.0f}")
    print(f"The scheduler's share of a core: {scheduler_seconds / seconds:.0%}")
    print(f"Tokens a second: {tally.tokens / seconds:,.0f}")
    print(f"Characters a second: {tally.characters / seconds:,.0f}")
    print(f"Messages a second: {tally.messages / seconds:,.0f}")
    print(f"Calls a second: {tally.calls / seconds:,.1f}")
    print(f"Tokens a message: {tally.tokens / tally.messages:.2f}")
    print(f"Gap between a stream's messages: p50 {median:.1f} ms, p99 {p99:.1f} ms, longest {longest:.1f} ms")


def capacity_for(workload: Workload) -> Capacity:
    """Has room for every stream and every adapter at once."""
    return Capacity(
        rows=workload.streams,
        max_context=CONTEXT,
        max_batch_tokens=4096,
        kv_pages=workload.streams * CONTEXT // PAGE_TOKENS,
        kv_page_tokens=PAGE_TOKENS,
        adapter_slots=workload.adapters,
        adapter_pages=workload.adapters,
        adapter_page_bytes=1 << 20,
    )


def write_model(tokenizer: PreTrainedTokenizerBase, folder: Path) -> Path:
    """Writes a tiny model for a tokenizer. The scheduler checks its weights, and nothing runs them."""
    config = {
        "model_type": "llama",
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": tokenizer.eos_token_id,
    }
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    modules = describe(config, folder).architecture.modules.values()
    weights = {module.weight_name: torch.zeros(module.weight_shape) for module in modules}
    save_file(weights, folder / "model.safetensors")
    return folder


@contextmanager
def serving(tokenizer: PreTrainedTokenizerBase, workload: Workload, step_seconds: float) -> Iterator[Process]:
    """Runs a scheduler with its default settings, and a stand-in for its executor."""
    text = tokenizer.encode(" ".join(workload.words), add_special_tokens=False, verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(tokenizer, Path(folder, "model"))
        spec = ModelSpec.from_pretrained(str(model))
        adapters = write_adapters(spec, Path(folder, "adapters"), workload.adapters)
        link = f"unix:{folder}/executors.sock"
        flags = ["--model", model, "--dtype", DTYPE, "--adapter-dir", adapters, "--state-dir", Path(folder, "state")]
        arguments = (link, identify(spec, DTYPE), capacity_for(workload), text, step_seconds)
        executor = multiprocessing.get_context("spawn").Process(target=run_stand_in, args=arguments, daemon=True)
        with Process("scheduler", *flags, "--listen", "127.0.0.1:0", "--executor-listen", link) as scheduler:
            executor.start()
            try:
                yield scheduler
            finally:
                executor.kill()
                executor.join()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--tokenizer", default=TOKENIZER, help="A folder, or a Hugging Face id.")
@click.option("--streams", type=click.IntRange(1, 2048), default=256)
@click.option("--adapters", type=click.IntRange(1, 256), default=32)
@click.option("--tokens", type=click.IntRange(4, 1024), default=512, help="In a reply, on average.")
@click.option("--stop", "stops", multiple=True, help="A stop string for every call. It may be repeated.")
@click.option("--step-ms", type=click.FloatRange(0.1, 1000), default=8.0, help="The assumed time of a step.")
@click.option("--seconds", type=click.FloatRange(0.5, 600), default=20.0, help="For which it measures.")
def main(
    tokenizer: str, streams: int, adapters: int, tokens: int, stops: Sequence[str], step_ms: float, seconds: float
) -> None:
    words = " ".join(topics.values()).split()  # the Python language reference
    workload = Workload(streams=streams, adapters=adapters, mean_tokens=tokens, stops=stops, words=words)
    with serving(AutoTokenizer.from_pretrained(tokenizer), workload, step_ms / 1000) as scheduler:
        address = scheduler.wait_for(r"Serving .* on (\S+)\.\n")[1]
        gc.freeze()  # A full collection in this process would show as a gap in every stream.
        uvloop.run(measure(address, psutil.Process(scheduler.process.pid), workload, seconds))


if __name__ == "__main__":
    main()
