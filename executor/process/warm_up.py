"""Dummy steps that compile and capture ahead of the first request."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lorakeet.executor.model.vision import TilePixels
from lorakeet.executor.step.outputs import SCORED_AT_ONCE
from lorakeet.executor.step.runner import Runner
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import StepShape
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Masks, Plan, Sampling
from lorakeet.models.vision import COLOURS

log = logging.getLogger(__name__)


class DummyAdapter(NamedTuple):
    rank: int
    dense: bool


NO_ADAPTER = DummyAdapter(rank=0, dense=False)
BASE_SLOT = 0
DUMMY_SLOT = 1
TRIED_RANKS = [1 << power for power in range(11)]
LEAST_GUESSES = 2  # that take a draft model through a round of its own

# With a mask, it reaches every kernel that a request's options may call for, and takes the most memory.
SAMPLING = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=1)
MASKS = Masks({0: b"\x01"})  # Row 0 may sample only token 0.


def warm_up(runner: Runner) -> None:
    if runner.kernels.device.type == "cuda":
        _warm_up_gpu(runner)
        return
    _run_dummy_step(runner, [1], NO_ADAPTER)
    if runner.kernels.name != "triton":  # Its interpreter would take minutes.
        _run_image(runner, _most_image_tokens(runner), NO_ADAPTER)


def run_largest_step(runner: Runner) -> None:
    """Runs what takes the most memory on a GPU."""
    _run_longest_steps(runner, _replayed_adapters(runner)[0])


def _warm_up_gpu(runner: Runner) -> None:
    """The largest steps come first, so that the graphs of the others fit in the memory of theirs."""
    log.info("Compiling kernels and capturing graphs.")
    started = time.monotonic()
    graphs = 0
    for adapter in _replayed_adapters(runner):
        _run_longest_steps(runner, adapter)
        _run_smaller_images(runner, adapter)
        for counts in reversed(_replayed_steps(runner, adapter)):
            _run_dummy_step(runner, counts, adapter)
            graphs += 1
    runner.expect_no_compiles()
    log.info("Warmed up in %.0f s, with graphs for %d shapes of step.", time.monotonic() - started, graphs)


def _replayed_adapters(runner: Runner) -> list[DummyAdapter]:
    """Returns the largest adapter of each class that the back end replays, the most demanding first."""
    tried = [NO_ADAPTER, *(DummyAdapter(rank, dense) for rank in TRIED_RANKS for dense in (False, True))]
    by_shape = {}
    for adapter in tried:
        shape = runner.step_shape(tokens=1, spans=1, rank=adapter.rank, dense=adapter.dense)
        if shape.replayable:
            by_shape[shape] = adapter
    return sorted(by_shape.values(), reverse=True)


def _replayed_steps(runner: Runner, adapter: DummyAdapter) -> list[list[int]]:
    """Returns a step of each replayable shape that a plan can have, as its rows' token counts. The least is first."""
    capacity = runner.capacity
    longest_chunk = _longest_chunk(runner)
    most_tokens = max(capacity.max_batch_tokens, longest_chunk if capacity.bidirectional else 0)
    steps: dict[StepShape, list[int]] = {}
    for tokens in range(1, most_tokens + 1):
        for chunk_tokens in (1, longest_chunk):
            rows = ceil_div(tokens, chunk_tokens)
            if rows > capacity.rows:
                continue
            shape = runner.step_shape(tokens=tokens, spans=rows, rank=adapter.rank, dense=adapter.dense)
            if shape.replayable and shape not in steps:
                steps[shape] = [min(chunk_tokens, tokens - first) for first in range(0, tokens, chunk_tokens)]
    return list(steps.values())


def _longest_chunk(runner: Runner) -> int:
    if runner.model.architecture.generates:
        return runner.capacity.max_context - 1  # The sampled token needs a place too.
    return runner.capacity.max_context


def _run_longest_steps(runner: Runner, adapter: DummyAdapter) -> None:
    capacity = runner.capacity
    tokens_each = min(_longest_chunk(runner), capacity.max_batch_tokens // capacity.rows)
    _run_dummy_step(runner, [tokens_each] * capacity.rows, adapter)
    if capacity.bidirectional:
        _run_dummy_step(runner, [capacity.max_context], adapter)
    else:
        _run_dummy_step(runner, [min(_longest_chunk(runner), capacity.max_batch_tokens)], adapter)
    _run_image(runner, _most_image_tokens(runner), adapter)


def _most_image_tokens(runner: Runner) -> int:
    """Returns the most tokens that any step can encode, which is 0 for a model that reads no images."""
    vision = runner.model.architecture.vision
    if vision is None or runner.model.encoder is None:
        return 0
    return max(vision.tiling.most_tokens, runner.capacity.image_tokens)


def _run_smaller_images(runner: Runner, adapter: DummyAdapter) -> None:
    """A quantized product has a kernel for each of a few ranges of token counts."""
    for power in range(_most_image_tokens(runner).bit_length()):
        _run_image(runner, 1 << power, adapter)


@torch.no_grad()
def _run_image(runner: Runner, tokens: int, adapter: DummyAdapter) -> None:
    """The image is a strip one token high, which takes more memory than any square tile of as many tokens."""
    vision = runner.model.architecture.vision
    if vision is None or runner.model.encoder is None:
        return
    side = vision.tiling.token_side
    pixels = torch.zeros(side, side * tokens, COLOURS, dtype=torch.uint8, device=runner.kernels.device)
    runner.model.encoder([TilePixels(_dummy_slot(runner, adapter), pixels)], runner.adapters, depth=1)


def _run_dummy_step(runner: Runner, counts: Sequence[int], adapter: DummyAdapter) -> None:
    """Every row's pages are page 0 and its recurrent state is state 0, which hold nothing yet."""
    slot = _dummy_slot(runner, adapter)
    chunks: list[Chunk] = []
    plan = Plan(epoch=0, step=0, chunks=chunks)
    for row, count in enumerate(counts):
        plan.admissions.append(Admission(row, [0] * count, count, SAMPLING))
        plan.page_writes.append((row, 0, 0))
        if runner.model.architecture.generates:
            scored = min(count - 1, SCORED_AT_ONCE) if row == 0 else 0
            chunks.append(Chunk(slot=slot, row=row, start=0, count=count, scored=scored, samples=1))
            plan.proposals[row] = LEAST_GUESSES
        else:
            chunks.append(Chunk(slot=slot, row=row, start=0, count=count, scored=0, samples=0))
    if runner.model.architecture.generates:
        plan.masked_rows.append(0)
    runner.execute(plan, receive_masks=lambda: MASKS).result()


def _dummy_slot(runner: Runner, adapter: DummyAdapter) -> int:
    if adapter == NO_ADAPTER:
        return BASE_SLOT
    runner.adapters.install_dummy(DUMMY_SLOT, adapter.rank, adapter.dense)
    return DUMMY_SLOT
