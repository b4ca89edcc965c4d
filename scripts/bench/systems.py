"""The systems under test. Each is a context manager that gives a function from jobs to output tokens a second."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import torch
import uvloop

from lorakeet.loading.spec import ModelSpec
from scripts.bench.tenants import WORK
from scripts.load_test import Job, run_jobs
from scripts.server import Server

Rate = Callable[[Sequence[Job]], float]


def lorakeet_rate(server: Server, jobs: Sequence[Job], concurrency: int | None = None) -> float:
    outcomes, seconds = uvloop.run(run_jobs({"server": server.address}, jobs, concurrency or len(jobs)))
    return _rate(jobs, sum(outcome.tokens for outcome in outcomes), seconds)


@contextmanager
def llama_cpp(spec: ModelSpec, adapters: Path, count: int, kind: str = "F16") -> Iterator[Rate]:
    from scripts.bench import to_gguf

    binary, base = WORK / "llama.cpp/bin/llama-server", adapters.parent / f"{kind}.gguf"
    if not binary.exists():
        script = Path(__file__).with_name("build_llama_cpp.sh")
        subprocess.run([script, WORK / "llama.cpp"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    if not base.exists():
        to_gguf.write_base(spec, base, kind)
    files = [adapters.parent / f"a{index}.gguf" for index in range(count)]
    for file in files:
        if not file.exists():
            to_gguf.write_adapter(spec, adapters / file.stem, file)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def call(method: str, path: str, body: object = None) -> dict:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=3000)) as connection:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())

    def complete(job: Job) -> int:
        scales = [{"id": index, "scale": int(file.stem == job.adapter)} for index, file in enumerate(files)]
        options = {"n_predict": job.output_tokens, "temperature": 0, "ignore_eos": True, "cache_prompt": False}
        return call("POST", "/completion", {"prompt": job.prompt, "lora": scales, **options})["tokens_predicted"]

    def rate(jobs: Sequence[Job]) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(len(jobs)) as threads:
            return _rate(jobs, sum(threads.map(complete, jobs)), time.perf_counter() - started)

    command = [binary, "-m", base, "--lora", ",".join(map(str, files)), "--lora-init-without-apply", "-np", count]
    command += [
        "-c",
        32768,
        "-kvu",
        "-t",
        torch.get_num_threads(),
        "--cache-ram",
        0,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    with (
        (WORK / "llama.log").open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(600):
                with suppress(OSError):
                    if call("GET", "/health").get("status") == "ok":
                        break
                if server.poll() is not None:
                    raise RuntimeError(f"llama-server stopped: see {log.name}")
                time.sleep(0.2)
            yield rate
        finally:
            server.kill()


@contextmanager
def peft(spec: ModelSpec, adapters: Path, count: int) -> Iterator[Rate]:
    """In this process: in float32 on a CPU, where that is faster than bfloat16."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    base = AutoModelForCausalLM.from_pretrained(spec.folder, dtype=dtype, device_map=device)
    model = PeftModel.from_pretrained(base, adapters / "a0", "a0", autocast_adapter_dtype=False)
    for index in range(1, count):
        model.load_adapter(adapters / f"a{index}", f"a{index}", autocast_adapter_dtype=False, low_cpu_mem_usage=True)
    model.to(device, dtype).eval()

    def rate(jobs: Sequence[Job]) -> float:
        started = time.perf_counter()
        prompts, length = torch.tensor([job.prompt for job in jobs], device=device), jobs[0].output_tokens
        options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False, "pad_token_id": 0}
        names = [job.adapter or "__base__" for job in jobs]
        output = model.generate(prompts, attention_mask=torch.ones_like(prompts), adapter_names=names, **options).cpu()
        return _rate(jobs, output.numel() - prompts.numel(), time.perf_counter() - started)

    yield rate


def _rate(jobs: Sequence[Job], tokens: int, seconds: float) -> float:
    if tokens != (wanted := sum(job.output_tokens for job in jobs)):
        raise RuntimeError(f"{tokens} of {wanted} tokens came back")
    return tokens / seconds
