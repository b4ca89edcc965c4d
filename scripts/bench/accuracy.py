"""Checks that Lorakeet strays no further from a model's exact output than its peer does, on real weights and text.

For a GGUF file, the reference is transformers in float32 on the file's exactly widened weights, and the peer is
llama.cpp. For the bfloat16 checkpoint, the reference is transformers in float32, and the peer is transformers in
bfloat16. Their results are kept, at 100 MB for each kind and 512 tokens, so a later run measures only Lorakeet.
The exit status is 1 if Lorakeet's mean KL divergence is the larger for any kind.

Example: python -m scripts.bench.accuracy --kinds Q4_0 --tokens 1024
"""

import hashlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click
import torch
from torch import Tensor

from lorakeet.cli import options
from lorakeet.cli.demo import MODEL
from lorakeet.loading.spec import ModelSpec
from scripts.bench import gguf_cache, logits, text
from scripts.bench.choices import names_option
from scripts.bench.markdown import print_table
from scripts.bench.tenants import WORK

FOLDER = WORK / Path(MODEL).name
SIXTEEN_BITS = "bfloat16"
KINDS = (*gguf_cache.KINDS, SIXTEEN_BITS)
BATCH_POSITIONS = 64  # Neighbouring positions err alike, so a standard error comes from the means of such batches.


@dataclass(frozen=True)
class Baseline:
    """What Lorakeet is measured against, for one kind of weights."""

    model: Path
    peer: str
    references: list[Tensor]  # each window's logits
    divergences: Tensor  # the peer's, at each position


def divergences(reference: Tensor, other: Tensor) -> Tensor:
    """Returns KL(reference ‖ other) in nats for each row of logits. Float32 would lose the smallest."""
    by_row = []
    for reference_row, other_row in zip(reference, other, strict=True):
        expected = reference_row.double().log_softmax(0)
        found = other_row.double().log_softmax(0)
        by_row.append(expected.exp() @ (expected - found))
    return torch.stack(by_row)


def standard_error(by_position: Tensor) -> float:
    means = by_position.view(-1, BATCH_POSITIONS).mean(1)
    return float(means.std()) / math.sqrt(len(means))


def cached(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        torch.save(compute(), unfinished)
        unfinished.rename(path)
    return torch.load(path, mmap=True)


def measure_baseline(spec: ModelSpec, kind: str, windows: list[list[int]]) -> Baseline:
    if kind == SIXTEEN_BITS:
        model = spec.folder
        weights = model / "model.safetensors"
        exact = logits.of_transformers(spec, torch.float32)
        peer_name = "transformers"
        peer = logits.of_transformers(spec, torch.bfloat16)
    else:
        model = gguf_cache.base_file(spec, FOLDER, kind)
        weights = model
        exact = logits.of_transformers(spec, torch.float32, model)
        peer_name = "llama.cpp"
        peer = logits.of_llama_cpp(model)

    def measure_window(window: list[int]) -> tuple[Tensor, Tensor]:
        inputs = (weights.stat().st_mtime_ns, window)  # A file that is made again is measured again.
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        folder = FOLDER / "accuracy" / kind / digest
        reference = cached(folder / "reference.pt", lambda: exact(window))
        return reference, cached(folder / "peer.pt", lambda: divergences(reference, peer(window)))

    references, peer_divergences = zip(*map(measure_window, windows), strict=True)
    return Baseline(model, peer_name, list(references), torch.cat(peer_divergences))


def measure_lorakeet(baseline: Baseline, dtype: str, windows: list[list[int]]) -> Tensor:
    run = logits.of_lorakeet(baseline.model, dtype)
    pairs = zip(baseline.references, windows, strict=True)
    return torch.cat([divergences(reference, run(window)) for reference, window in pairs])


def passes(ours: Tensor, theirs: Tensor) -> bool:
    return bool(ours.mean() <= theirs.mean())


def describe(ours: Tensor, theirs: Tensor) -> list[str]:
    difference = ours - theirs
    return [
        f"{theirs.mean():.3e}",
        f"{ours.mean():.3e}",
        f"{difference.mean():+.2e} ± {standard_error(difference):.1e}",
        f"{ours.mean() / theirs.mean():.3f}",
        "passes" if passes(ours, theirs) else "FAILS",
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@names_option("--kinds", KINDS)
@click.option("--tokens", type=click.IntRange(1, 65_536), default=4096, help="It is rounded up to windows of 512.")
@options.dtype
def main(kinds: list[str], tokens: int, dtype: str) -> None:
    spec = ModelSpec.from_pretrained(MODEL)
    windows = text.windows(spec, math.ceil(tokens / text.WINDOW_TOKENS))
    # These come first, because an executor leaves torch only one thread.
    baselines = {kind: measure_baseline(spec, kind, windows) for kind in kinds}

    rows = []
    all_pass = True
    for kind, baseline in baselines.items():
        ours = measure_lorakeet(baseline, dtype, windows)
        rows.append([kind, baseline.peer, *describe(ours, baseline.divergences)])
        all_pass &= passes(ours, baseline.divergences)
    print_table(["Weights", "Peer", "Peer's KL", "Lorakeet's KL", "Difference", "Lorakeet ÷ peer", "Gate"], rows)
    positions = len(windows) * text.WINDOW_TOKENS
    print(f"\nMeans in nats over {positions} positions, with --dtype {dtype}. After ± is one standard error.")
    if not all_pass:
        sys.exit(1)


if __name__ == "__main__":
    main()
