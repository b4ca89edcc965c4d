"""`lorakeet serve` at its defaults, through gRPC, and then PEFT on the same files. They take turns on the card."""

import http.client
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families

from lorakeet.clients import Client
from lorakeet.loading.spec import ModelSpec
from scripts.bench import systems
from scripts.bench.tenants import make_jobs, random_prompt
from scripts.gpu_check import answers, random_model
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.report import Report, at_least
from scripts.server import Server
from tests.support.tiny import make_tokenizer

OTHER_RANKS = {"r8": 8, "r64": 64}  # by adapter. They reach what a warm-up at one rank would miss.
VARIED_OPTIONS = (
    {"temperature": 0},
    {"temperature": 1, "top_p": 0.9, "top_k": 40},
    {"temperature": 0.7, "min_p": 0.05, "logprobs": 3},
    {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    {"prompt_logprobs": True},
)
LATE_COMPILES = "lorakeet_late_compiles_total"
LEAST_OVER_PEFT = 10
MEMORY_POLL_SECONDS = 0.05
GIB = 1 << 30


def run(bench: Bench, report: Report) -> None:
    with tempfile.TemporaryDirectory() as model_folder, tempfile.TemporaryDirectory() as adapter_folder:
        spec = random_model.write_config(bench, Path(model_folder))
        make_tokenizer().save_pretrained(model_folder)
        ranks = {f"a{index}": bench.sizes.rank for index in range(bench.sizes.rows)} | OTHER_RANKS
        for name, rank in ranks.items():
            random_model.write_adapter(bench, spec, rank, Path(adapter_folder, name))
        with random_model.weights_in_memory(bench, spec):
            _race(bench, report, spec, Path(adapter_folder), list(ranks))


def _race(bench: Bench, report: Report, spec: ModelSpec, adapters: Path, names: Sequence[str]) -> None:
    sizes = bench.sizes
    jobs = partial(make_jobs, "distinct", spec, sizes.rows, sizes.request_prompt)
    cache = bench.describe_cache()
    with _watch_memory(bench, report), Server(spec.folder, "--adapter-dir", adapters, *_flags(bench)) as server:
        try:
            report.figure(f"time to ready, {cache}", server.ready_seconds, "s")
            given = answers.ask(server.address, spec, ["", "a0", "a1", *OTHER_RANKS], sizes)
            systems.lorakeet_rate(server, jobs(2))  # This loads the adapters.
            ours = max(systems.lorakeet_rate(server, jobs(sizes.request_output)) for _ in range(sizes.rounds))
            workload = f"{sizes.rows} distinct adapters, {sizes.request_prompt} tokens in, {sizes.request_output} out"
            report.figure(f"rate with {workload}", ours, "tokens/s")
            with report.part("a varied workload"):
                _send_varied_requests(bench, server, spec, ["", *reversed(names)])
                _check_log_and_metrics(report, server)
        finally:
            lines = [line for line in server.log.splitlines() if " ended OK " not in line]
            print("The server's log, without the requests that ended well:", *lines, sep="\n")

    peft = systems.load_peft(spec, [adapters / name for name in names], bench.dtype)
    with report.part("answers against PEFT"):
        answers.judge(report, given, peft, bench.dtype)
    systems.peft_rate(peft, jobs(2))
    theirs = systems.peft_rate(peft, jobs(sizes.request_output))
    report.figure("PEFT's rate with the same", theirs, "tokens/s")
    report.figure("rate over PEFT's", ours / theirs, "", at_least(LEAST_OVER_PEFT))


def _flags(bench: Bench) -> list[object]:
    """Only a rehearsal sets any size."""
    options = bench.runner_options
    values = {
        "--metrics-listen": "127.0.0.1:0",
        "--device": bench.device_name,
        "--tuning": options.tuning_file,
        "--max-batch-tokens": options.max_batch_tokens,
        "--kv-memory": options.kv_memory,
        "--adapter-memory": options.adapter_memory,
    }
    return [f"{flag}={value}" for flag, value in values.items() if value]


def _send_varied_requests(bench: Bench, server: Server, spec: ModelSpec, adapters: Sequence[str]) -> None:
    """Requests of many lengths, ranks and options. They end at different times, so the batch takes many sizes."""
    sizes = bench.sizes
    lengths = [1, sizes.request_prompt, sizes.chunk + 1, sizes.context, 3, sizes.request_prompt + 1, sizes.prompt + 1]

    def send(index: int) -> None:
        responses = client.generate(
            random_prompt(spec, lengths[index % len(lengths)]),
            adapter=adapters[index % len(adapters)],
            max_tokens=1 + index % sizes.request_output,
            ignore_eos=True,
            **VARIED_OPTIONS[index % len(VARIED_OPTIONS)],
        )
        list(responses)

    count = max(sizes.most_rows, len(lengths))
    with Client(server.address) as client, ThreadPoolExecutor(sizes.most_rows // 2) as threads:
        list(threads.map(send, range(count)))


def _check_log_and_metrics(report: Report, server: Server) -> None:
    metrics = _read_metrics(server)
    late = metrics[LATE_COMPILES]
    report.check("nothing was compiled or captured after the warm-up", late == 0, f"{LATE_COMPILES} is {late:.0f}")
    restarts = metrics["lorakeet_executor_restarts_total"]  # A restart is hidden from the clients.
    report.check("the executor never failed", restarts == 0, f"{restarts:.0f} restarts")


def _read_metrics(server: Server) -> dict[str, float]:
    address = server.wait_for(r"Metrics are at http://(\S+)/metrics")[1]
    with closing(http.client.HTTPConnection(address, timeout=20)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


@contextmanager
def _watch_memory(bench: Bench, report: Report) -> Iterator[None]:
    """Reports the most of the card's memory that the block took, from outside the server's processes."""
    if not bench.is_gpu:
        yield
        return
    torch.cuda.empty_cache()
    free_at_first, total = torch.cuda.mem_get_info()
    readings = [free_at_first]
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(MEMORY_POLL_SECONDS):
            free, _ = torch.cuda.mem_get_info()
            readings.append(free)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
        report.figure(f"peak memory, of the card's {total / GIB:.1f} GiB", (free_at_first - min(readings)) / GIB, "GiB")
