"""The systems under test. Lorakeet and its peers each turn a list of jobs into output tokens a second."""

import http.client
import json
import socket
import subprocess
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import uvloop

from lorakeet.loading.spec import ModelSpec
from scripts.bench import gguf_cache, llama_build
from scripts.bench.tenants import WORK
from scripts.load.jobs import Job
from scripts.load.sending import run_jobs
from scripts.server import Server

Rate = Callable[[Sequence[Job]], float]
"""Runs jobs, all at once, and returns the output tokens a second."""

PEFT_BASE = "__base__"  # PEFT's name for no adapter
LLAMA_CONTEXT = 32768  # tokens, shared by all requests
LLAMA_START_SECONDS = 120
LLAMA_CALL_SECONDS = 3000


class Timing(NamedTuple):
    """Of jobs that ran together, and gave all of their tokens."""

    seconds: float
    decoding_seconds: float  # the longest that any job took from its first token to its last


def time_lorakeet(server: Server, jobs: Sequence[Job], concurrency: int | None = None) -> Timing:
    run = uvloop.run(run_jobs({"server": server.address}, jobs, concurrency or len(jobs)))
    _check_tokens(jobs, sum(outcome.tokens for outcome in run.outcomes))
    return Timing(run.seconds, max(sum(outcome.gaps) for outcome in run.outcomes))


def lorakeet_rate(server: Server, jobs: Sequence[Job], concurrency: int | None = None) -> float:
    return _output_tokens(jobs) / time_lorakeet(server, jobs, concurrency).seconds


@dataclass(frozen=True)
class LlamaServer:
    port: int
    adapter_names: Sequence[str]
    ready_seconds: float

    def time(self, jobs: Sequence[Job]) -> Timing:
        """It is spared the cost of streaming, so the time of decoding is the one that it reports."""
        started = time.perf_counter()
        with ThreadPoolExecutor(len(jobs)) as threads:
            replies = list(threads.map(self._complete, jobs))
            seconds = time.perf_counter() - started
        _check_tokens(jobs, sum(reply["tokens_predicted"] for reply in replies))
        return Timing(seconds, max(reply["timings"]["predicted_ms"] for reply in replies) / 1000)

    def rate(self, jobs: Sequence[Job]) -> float:
        return _output_tokens(jobs) / self.time(jobs).seconds

    def _complete(self, job: Job) -> dict[str, Any]:
        scales = [{"id": index, "scale": int(name == job.adapter)} for index, name in enumerate(self.adapter_names)]
        body = {
            "prompt": job.prompt,
            "lora": scales,
            "n_predict": job.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "cache_prompt": False,
        }
        reply = _call_llama(self.port, "POST", "/completion", json.dumps(body))
        if "error" in reply:
            raise RuntimeError(f"llama-server refused a request: {reply['error']}")
        return reply


@contextmanager
def llama_cpp(spec: ModelSpec, adapters: Path, count: int, kind: str = "F16") -> Iterator[Rate]:
    """Runs llama.cpp's server, with the model as GGUF of this `kind`, and the first `count` adapters of a folder."""
    base_file = gguf_cache.base_file(spec, adapters.parent, kind)
    with llama_server(base_file, gguf_cache.adapter_files(spec, adapters, count), slots=count) as server:
        yield server.rate


@contextmanager
def llama_server(base_file: Path, adapter_files: Sequence[Path], slots: int) -> Iterator[LlamaServer]:
    """Runs llama.cpp's server on GGUF files, for `slots` requests at once. A job names an adapter by its stem."""
    binary = llama_build.built(llama_build.SERVER)
    names = [file.stem for file in adapter_files]
    port = _free_port()

    command = [str(binary), "-m", str(base_file), "--offline"]
    if adapter_files:
        command += ["--lora", ",".join(str(file) for file in adapter_files), "--lora-init-without-apply"]
    command += ["-np", str(slots), "-c", str(LLAMA_CONTEXT), "-kvu"]
    command += ["--cache-ram", "0", "--ctx-checkpoints", "0"]  # No prompt repeats, so saving states only costs time.
    command += ["-t", str(torch.get_num_threads())]
    command += ["--host", "127.0.0.1", "--port", str(port)]

    log_path = WORK / "llama.log"
    started = time.perf_counter()
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            _wait_for_llama(process, port, log_path)
            yield LlamaServer(port, names, ready_seconds=time.perf_counter() - started)
        finally:
            process.kill()


@contextmanager
def peft(spec: ModelSpec, adapters: Path, count: int) -> Iterator[Rate]:
    """Runs PEFT in this process, with the first `count` adapters of a folder."""
    folders = [adapters / f"a{index}" for index in range(count)]
    yield partial(peft_rate, load_peft(spec, folders, peft_dtype()))


def load_peft(spec: ModelSpec, adapters: Sequence[Path], dtype: torch.dtype) -> torch.nn.Module:
    """Each adapter is named after its folder."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    first, *others = adapters
    base = AutoModelForCausalLM.from_pretrained(spec.folder, dtype=dtype, device_map=device)
    model = PeftModel.from_pretrained(base, first, first.name, autocast_adapter_dtype=False)
    for folder in others:
        model.load_adapter(folder, folder.name, autocast_adapter_dtype=False, low_cpu_mem_usage=True)
    cast_parameters(model.to(device), dtype)
    return model.eval()


def cast_parameters(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """`Module.to` would round RoPE's frequencies too."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def peft_rate(model: torch.nn.Module, jobs: Sequence[Job]) -> float:
    started = time.perf_counter()
    prompts = torch.tensor([job.prompt for job in jobs], device=model.device)
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        adapter_names=[job.adapter or PEFT_BASE for job in jobs],
        min_new_tokens=jobs[0].output_tokens,
        max_new_tokens=jobs[0].output_tokens,
        do_sample=False,
        pad_token_id=0,
    )
    output = output.cpu()  # This waits for a GPU to finish.
    seconds = time.perf_counter() - started
    _check_tokens(jobs, output.numel() - prompts.numel())
    return _output_tokens(jobs) / seconds


@cache
def peft_dtype() -> torch.dtype:
    """The faster of two types. A CPU is faster in bfloat16 only if it has that arithmetic, so a product is timed."""
    if torch.cuda.is_available():
        return torch.bfloat16

    def seconds(dtype: torch.dtype) -> float:
        batch = torch.ones(32, 1024, dtype=dtype)
        weight = torch.ones(8192, 1024, dtype=dtype)
        return min(timeit.repeat(lambda: torch.nn.functional.linear(batch, weight), number=1, repeat=10))

    return min(torch.float32, torch.bfloat16, key=seconds)


def _output_tokens(jobs: Sequence[Job]) -> int:
    return sum(job.output_tokens for job in jobs)


def _check_tokens(jobs: Sequence[Job], tokens: int) -> None:
    wanted = _output_tokens(jobs)
    if tokens != wanted:
        raise RuntimeError(f"{tokens} of {wanted} tokens came back")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_for_llama(process: subprocess.Popen[bytes], port: int, log_path: Path) -> None:
    deadline = time.monotonic() + LLAMA_START_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if _call_llama(port, "GET", "/health").get("status") == "ok":
                return
        if process.poll() is not None:
            raise RuntimeError(f"llama-server stopped: see {log_path}")
        time.sleep(0.05)
    raise RuntimeError(f"llama-server was not ready in {LLAMA_START_SECONDS} s: see {log_path}")


def _call_llama(port: int, method: str, path: str, body: str | None = None) -> dict[str, Any]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=LLAMA_CALL_SECONDS)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())
