"""Sizes the KV cache and the adapter pool for this machine, and warms the runner up."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from lorakeet.common.errors import StartupError
from lorakeet.common.sizes import available_host_memory, exact_size, format_size
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.vision import Picture
from lorakeet.executor.step.runner import Runner
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import PAGE_TOKENS
from lorakeet.link.plan import Admission, Capacity, Chunk, Plan, Sampling

log = logging.getLogger(__name__)

MAX_ROWS = 256
MAX_SLOTS = 1024
MAX_ADAPTER_PAGES = 4096  # Pages grow with the pool, which keeps each slot's page table small.
MIN_ADAPTER_PAGE = 1024
BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
# Default shares of free memory. A CPU's is shared with other programs, and is taken only as it is used.
KV_SHARE = {"cpu": 0.25, "cuda": 0.8}
ADAPTER_SHARE = {"cpu": 0.15, "cuda": 0.2}
IMAGE_SHARE = 0.02
GPU_RESERVE = 0.05  # of all its memory, for graphs and fragmentation
WARM_RANK = 16
UNSET = 1 << 62


@dataclass(frozen=True)
class RunnerOptions:
    """The operator's choices, with 0 for none."""

    max_context: int = 0
    max_batch_tokens: int = 0
    kv_memory: int = 0
    adapter_memory: int = 0
    image_memory: int = 0
    quantize: bool = False
    fp8_cache: bool = False
    draft_tokens: int = 0
    draft_model: str = ""
    neighbours: int = 1  # executors on this host, this one included


def start_runner(model: Model, kernels: Kernels, options: RunnerOptions) -> Runner:
    device, parallel = kernels.device.type, model.parallel
    states = [*model.states, *([model.eagle.state] if model.eagle else [])]
    spec, page_bytes = model.spec, sum(math.prod(state.shape) * state.dtype.itemsize for state in states)
    tokens, context = options.max_batch_tokens or BATCH_TOKENS[device], options.max_context or spec.max_positions
    least = Capacity(min(MAX_ROWS, tokens), context, tokens, 1, PAGE_TOKENS, 1, 1, MIN_ADAPTER_PAGE)
    least = replace(least, recurrent=bool(spec.conv_layers), bidirectional=not spec.causal, stages=parallel.stages)
    if spec.vision:  # A token costs the tower about what it costs the language model.
        least = replace(least, feature_pages=1, image_tokens=max(spec.vision.tiling.usual_tokens, tokens // 2))
    free = _free_gpu_memory(Runner(model, kernels, least)) if device == "cuda" else available_host_memory()
    # The scheduler hands out one set of pages for all ranks, so they all size their caches for the tightest.
    free, page_bytes = parallel.least(free), -parallel.least(-page_bytes)
    kv, pool = (parallel.least(size or UNSET) % UNSET for size in (options.kv_memory, options.adapter_memory))
    options = replace(options, kv_memory=kv, adapter_memory=pool, neighbours=-parallel.least(-options.neighbours))
    if spec.vision:
        token_bytes = spec.hidden_size * kernels.activation_dtype.itemsize
        pages = _feature_pages(spec.vision.tiling.most_tokens, token_bytes, options.image_memory, free)
        least, free = replace(least, feature_pages=pages), free - pages * PAGE_TOKENS * token_bytes
    capacity = _fit(least, options, page_bytes, free, device)
    log.info(
        "KV cache: %s for %d tokens. Adapter pool: %s. Context: %d tokens. Step: %d tokens.",
        format_size(capacity.kv_pages * page_bytes),
        capacity.kv_pages * PAGE_TOKENS,
        format_size(capacity.adapter_pages * capacity.adapter_page_bytes),
        capacity.max_context,
        tokens,
    )
    if capacity.max_context < context:
        log.warning("The KV cache limits the context to %d of the model's %d tokens.", capacity.max_context, context)
    runner = Runner(model, kernels, capacity)
    _warm_up(runner)
    return runner


def _warm_up(runner: Runner) -> None:
    """Compiles and captures ahead of the first request. A GPU has a graph for each size, with and without LoRA."""
    if runner.kernels.device.type != "cuda":
        _run_dummy_step(runner, 1, 1, rank=0)
        if runner.kernels.name != "triton":  # Its interpreter would take minutes.
            _run_largest_image(runner, rank=0)
        return
    for rank in (WARM_RANK, 0):
        _run_largest_step(runner, rank)
        for rows in range(runner.capacity.rows, 0, -1):
            if rows <= 16 or rows % 16 == 0 or rows == runner.capacity.rows:
                _run_dummy_step(runner, rows, 1, rank)


def _feature_pages(largest_tile: int, token_bytes: int, wished: int, free: int) -> int:
    page_bytes, least = PAGE_TOKENS * token_bytes, -(-largest_tile // PAGE_TOKENS)
    pages = wished // page_bytes if wished else max(least, int(IMAGE_SHARE * free) // page_bytes)
    if pages < least or pages * page_bytes > free:
        raise StartupError(
            f"--image-memory must be from {exact_size(least * page_bytes)}, which the largest tile takes, "
            f"to the {exact_size(free)} that is free"
        )
    log.info("Image features: %s for %d tokens.", format_size(pages * page_bytes), pages * PAGE_TOKENS)
    return pages


def _fit(least: Capacity, options: RunnerOptions, page_bytes: int, free: int, device: str) -> Capacity:
    if (wished := options.kv_memory + options.adapter_memory) > free:
        raise StartupError(f"--kv-memory and --adapter-memory ask for {exact_size(wished)}; {exact_size(free)} is free")
    share = free / options.neighbours if device == "cpu" else free
    adapter_memory = options.adapter_memory or int(min(ADAPTER_SHARE[device] * share, (free - options.kv_memory) / 2))
    usable = least.rows * -(-least.max_context // PAGE_TOKENS) * page_bytes
    kv_memory = options.kv_memory or int(min(KV_SHARE[device] * share, free - adapter_memory, usable))
    kv_pages = kv_memory // page_bytes
    if kv_pages * PAGE_TOKENS < (needed := options.max_context or 1):
        raise StartupError(
            f"a KV cache of {exact_size(kv_memory)} is too small: a context of {max(needed, PAGE_TOKENS)} tokens needs "
            f"{exact_size(-(-needed // PAGE_TOKENS) * page_bytes)}; raise --kv-memory or lower --max-context"
        )
    adapter_page = max(MIN_ADAPTER_PAGE, 1 << (max(1, adapter_memory - 1) // MAX_ADAPTER_PAGES).bit_length())
    if not (adapter_pages := adapter_memory // adapter_page):
        raise StartupError(f"--adapter-memory must be at least {format_size(MIN_ADAPTER_PAGE)}")
    return replace(
        least,
        max_context=min(least.max_context, kv_pages * PAGE_TOKENS),
        kv_pages=kv_pages,
        adapter_slots=min(MAX_SLOTS, adapter_pages),
        adapter_pages=adapter_pages,
        adapter_page_bytes=adapter_page,
    )


def _free_gpu_memory(runner: Runner) -> int:
    """What is left after the activations of the largest step, as measured."""
    torch.cuda.reset_peak_memory_stats()
    _run_largest_step(runner, WARM_RANK)
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return max(0, free - activations - int(GPU_RESERVE * total))


def _run_largest_step(runner: Runner, rank: int) -> None:
    capacity = runner.capacity
    _run_dummy_step(
        runner, capacity.rows, min(capacity.max_context - 1, capacity.max_batch_tokens // capacity.rows), rank
    )
    if capacity.bidirectional:
        _run_dummy_step(runner, 1, capacity.max_context, rank)
    _run_largest_image(runner, rank)


@torch.no_grad()
def _run_largest_image(runner: Runner, rank: int) -> None:
    """A strip one token high, with as many as any step can encode: no square tile is the worst case."""
    if (vision := runner.model.spec.vision) and runner.model.encoder:
        side, tokens = vision.tiling.token_side, max(vision.tiling.most_tokens, runner.capacity.image_tokens)
        pixels = torch.zeros(side, side * tokens, 3, dtype=torch.uint8, device=runner.kernels.device)
        runner.model.encoder([Picture(min(rank, 1), pixels)], runner.adapters, depth=1)


def _run_dummy_step(runner: Runner, rows: int, count: int, rank: int) -> None:
    """Every row's pages are page 0, which holds nothing yet."""
    slot, samples = min(rank, 1), int(runner.model.spec.generates)
    if slot:
        runner.adapters.install_dummy(slot, rank)
    admissions = [Admission(row, [0] * count, count, Sampling(temperature=1, logprobs=1)) for row in range(rows)]
    chunks = [Chunk(slot, row, 0, count, (count - 1) * samples, samples) for row in range(rows)]
    runner.execute(Plan(0, 0, admissions=admissions, chunks=chunks)).result()
