"""What n-gram drafts gain on a copying task and cost on `distinct`, and what constraints cost other requests.

Example: python -m scripts.bench.decoding
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from lorakeet.cli.demo import MODEL
from lorakeet.clients import Client
from lorakeet.loading.spec import ModelSpec
from scripts.bench.systems import lorakeet_rate
from scripts.bench.tenants import WORK, make_jobs, random_prompt, write_adapters
from scripts.server import Server

# Model-written.
PASSAGE = (
    "The ferry leaves the north pier at 7:45 on weekdays, and calls at Gull Island only when the tide is above two "
    "metres. Bicycles travel free, but must be tied to the rail behind the wheelhouse. In fog the master may cancel "
    "any crossing without notice, and tickets then stay valid for thirty days. The cafe on the upper deck sells soup, "
    "bread and coffee until the last harbour light is in sight."
)
ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 50}


def copying(server: Server) -> tuple[float, str]:
    prompt = f"Copy {time.monotonic_ns()}.\n\nOriginal: {PASSAGE}\n\nExact copy: {PASSAGE[:31]}"
    with Client(server.address) as client:
        started = time.perf_counter()
        responses = list(client.generate(prompt, max_tokens=80, temperature=0, ignore_eos=True))
    return 80 / (time.perf_counter() - started), "".join(response.text for response in responses)


def neighbours_seconds(server: Server, spec: ModelSpec, others: dict[str, Any]) -> float:
    """Of 16 plain requests, beside 16 that run at least as long with the options `others`."""

    def ask(options: dict[str, Any]) -> float:
        list(
            client.generate(
                random_prompt(spec, 64), **{"max_tokens": 64, "temperature": 0, "ignore_eos": True} | options
            )
        )
        return time.perf_counter()

    with Client(server.address) as client, ThreadPoolExecutor(32) as threads:
        started = time.perf_counter()
        return max(list(threads.map(ask, [others, {}] * 16))[1::2]) - started


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", default=5)
def main(rounds: int) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    flags = "--adapter-dir", write_adapters(spec, WORK / Path(MODEL).name / "adapters", 32)
    copies, distinct, beside = ([0.0, 0.0] for _ in range(3))
    with Server(MODEL, *flags) as plain, Server(MODEL, *flags, "--speculate", "ngram") as drafting:
        for _ in range(rounds):
            for index, (server, others) in enumerate(((plain, {}), (drafting, {"json_schema": SCHEMA}))):
                rate, text = copying(server)
                copies[index] = max(copies[index], rate)
                distinct[index] = max(distinct[index], lorakeet_rate(server, make_jobs("distinct", spec, 32, 64, 64)))
                beside[index] = max(beside[index], 16 * 64 / neighbours_seconds(plain, spec, others))
    print(f"The model copied the passage: {text[:200] in PASSAGE}")
    for name, (before, after) in (
        ("copying, drafts", copies),
        ("distinct, drafts", distinct),
        ("plain requests, constraints beside them", beside),
    ):
        print(f"{name}: {before:.1f} tokens/s without, {after:.1f} with. Ratio: {after / before:.2f}")


if __name__ == "__main__":
    main()
