"""Runs ten times the requests, and ten times the context, and sets time and memory beside what they need.

Example: python -m scripts.bench.scaling
"""

from lorakeet.cli.demo import MODEL
from lorakeet.common.sizes import format_size
from lorakeet.loading.spec import ModelSpec
from scripts.bench.ceilings import Costs, Machine
from scripts.bench.systems import lorakeet_rate
from scripts.bench.tenants import make_jobs
from scripts.server import Server

OUTPUT_TOKENS = 16
PAIRS = {"requests": ((32, 64), (320, 64)), "context": ((1, 600), (1, 6000))}


def main() -> None:
    spec, machine = ModelSpec.from_pretrained(MODEL), Machine.measure()
    costs = Costs.of(spec)
    print("| Ten times the | Requests, prompt tokens | Time grew | Least time grew | Peak memory grew | Its KV takes |")
    print("|---" * 6 + "|")
    for name, (small, large) in PAIRS.items():
        with Server(MODEL) as server:
            lorakeet_rate(server, make_jobs("base", spec, 8, 64, 2))
            seconds, least, peaks = [], [], []
            for requests, prompt_tokens in (small, large):
                jobs = make_jobs("base", spec, requests, prompt_tokens, OUTPUT_TOKENS)
                seconds.append(requests * OUTPUT_TOKENS / lorakeet_rate(server, jobs))
                least.append(costs.least_seconds(jobs, machine))
                peaks.append(sum(server.peak_bytes()))
        kv = 2 * costs.kv * large[0] * (large[1] + OUTPUT_TOKENS)
        growth = " | ".join(f"{after / before:.1f} times" for before, after in (seconds, least))
        print(f"| {name} | {small} to {large} | {growth} | {format_size(peaks[1] - peaks[0])} | {format_size(kv)} |")


if __name__ == "__main__":
    main()
