"""Dummy steps that compile and capture ahead of the first request."""

import torch

from lorakeet.executor.model.vision import TilePixels
from lorakeet.executor.step.runner import Runner
from lorakeet.link.plan import Admission, Chunk, Plan, Sampling
from lorakeet.models.vision import COLOURS

WARM_RANK = 16
NO_ADAPTER = 0  # as a rank, and as a slot
DUMMY_SLOT = 1
# A GPU has a graph for each batch size up to this, and then for its multiples.
GRAPH_SIZE_STEP = 16


def warm_up(runner: Runner) -> None:
    if runner.kernels.device.type == "cuda":
        _warm_up_gpu(runner)
        return
    _run_dummy_step(runner, rows=1, tokens_each=1, rank=NO_ADAPTER)
    if runner.kernels.name != "triton":  # Its interpreter would take minutes.
        _run_largest_image(runner, NO_ADAPTER)


def run_largest_step(runner: Runner, rank: int) -> None:
    capacity = runner.capacity
    tokens_each = min(capacity.max_context - 1, capacity.max_batch_tokens // capacity.rows)
    _run_dummy_step(runner, rows=capacity.rows, tokens_each=tokens_each, rank=rank)
    if capacity.bidirectional:
        _run_dummy_step(runner, rows=1, tokens_each=capacity.max_context, rank=rank)
    _run_largest_image(runner, rank)


def _warm_up_gpu(runner: Runner) -> None:
    most_rows = runner.capacity.rows
    for rank in (WARM_RANK, NO_ADAPTER):
        run_largest_step(runner, rank)
        for rows in range(most_rows, 0, -1):
            if rows <= GRAPH_SIZE_STEP or rows % GRAPH_SIZE_STEP == 0 or rows == most_rows:
                _run_dummy_step(runner, rows=rows, tokens_each=1, rank=rank)


@torch.no_grad()
def _run_largest_image(runner: Runner, rank: int) -> None:
    """A strip one token high, with as many tokens as any step can encode. No square tile is the worst case."""
    vision = runner.model.architecture.vision
    if vision is None or runner.model.encoder is None:
        return
    side = vision.tiling.token_side
    tokens = max(vision.tiling.most_tokens, runner.capacity.image_tokens)
    pixels = torch.zeros(side, side * tokens, COLOURS, dtype=torch.uint8, device=runner.kernels.device)
    runner.model.encoder([TilePixels(_dummy_slot(runner, rank), pixels)], runner.adapters, depth=1)


def _run_dummy_step(runner: Runner, *, rows: int, tokens_each: int, rank: int) -> None:
    """Every row's pages are page 0 and its recurrent state is state 0, which hold nothing yet."""
    slot = _dummy_slot(runner, rank)
    if runner.model.architecture.generates:
        chunk = Chunk(slot=slot, row=0, start=0, count=tokens_each, scored=tokens_each - 1, samples=1)
    else:
        chunk = Chunk(slot=slot, row=0, start=0, count=tokens_each, scored=0, samples=0)
    sampling = Sampling(temperature=1, logprobs=1)
    plan = Plan(epoch=0, step=0)
    for row in range(rows):
        plan.admissions.append(Admission(row, [0] * tokens_each, tokens_each, sampling))
        plan.chunks.append(chunk._replace(row=row))
    runner.execute(plan).result()


def _dummy_slot(runner: Runner, rank: int) -> int:
    if rank == NO_ADAPTER:
        return NO_ADAPTER
    runner.adapters.install_dummy(DUMMY_SLOT, rank)
    return DUMMY_SLOT
