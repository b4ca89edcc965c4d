"""Sizes the KV cache, the adapter pool and the image features for this machine."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from lorakeet.common.config import MAX_SLOTS
from lorakeet.common.errors import StartupError
from lorakeet.common.sizes import available_host_memory, exact_size, format_size
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.process import kv_cache
from lorakeet.executor.process.options import RunnerOptions
from lorakeet.executor.process.warm_up import run_largest_step
from lorakeet.executor.step.runner import Runner
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import PAGE_TOKENS
from lorakeet.link.plan import Capacity
from lorakeet.models.architecture import Architecture

log = logging.getLogger(__name__)

MAX_ROWS = 256
MAX_ADAPTER_PAGES = 4096  # Pages grow with the pool, which keeps each slot's page table small.
MIN_ADAPTER_PAGE = 1024
BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
# Default shares of free memory. A CPU's is shared with other programs, and is taken only as it is used.
KV_SHARE = {"cpu": 0.25, "cuda": 0.8}
ADAPTER_SHARE = {"cpu": 0.15, "cuda": 0.2}
IMAGE_SHARE = 0.02
GPU_RESERVE = 0.05  # of all its memory, for graphs and fragmentation
LARGER_THAN_ANY_SIZE = 1 << 62


@dataclass(frozen=True)
class Budget:
    """What the caches must fit in, in bytes. Every rank of a replica has the same one."""

    device: str
    free: int
    kv: kv_cache.Sizes
    asked_for_kv: int  # or 0
    asked_for_adapters: int
    neighbours: int

    @property
    def own_share(self) -> float:
        """Executors on one host share its memory, while each has a GPU to itself."""
        if self.device == "cpu":
            return self.free / self.neighbours
        return self.free


def fit_capacity(model: Model, kernels: Kernels, options: RunnerOptions) -> Capacity:
    smallest = kv_cache.with_layer_kinds(_smallest_capacity(model, kernels, options), model)
    if kernels.device.type == "cuda":
        free = _free_gpu_memory(Runner(model, kernels, smallest))
    else:
        free = available_host_memory()
    budget = _agree_on_budget(model, kernels, options, smallest, free)

    capacity = smallest
    vision = model.architecture.vision
    if vision:
        page_bytes = PAGE_TOKENS * model.architecture.hidden_size * kernels.activation_dtype.itemsize
        pages = _feature_pages(vision.tiling.most_tokens, page_bytes, options.image_memory, budget.free)
        capacity = replace(capacity, feature_pages=pages)
        budget = replace(budget, free=budget.free - pages * page_bytes)

    asked = budget.asked_for_kv + budget.asked_for_adapters
    if asked > budget.free:
        raise StartupError(
            f"--kv-memory and --adapter-memory ask for {exact_size(asked)}; {exact_size(budget.free)} is free"
        )
    adapter_memory = budget.asked_for_adapters or _default_adapter_memory(budget)
    kv_memory = budget.asked_for_kv or _default_kv_memory(budget, capacity, adapter_memory)
    capacity = kv_cache.with_memory(capacity, kv_memory, budget.kv, needed_tokens=options.max_context or 1)
    capacity = _with_adapter_pool(capacity, adapter_memory)
    _report(capacity, budget, full_context=smallest.max_context)
    return capacity


def _smallest_capacity(model: Model, kernels: Kernels, options: RunnerOptions) -> Capacity:
    """The step's limits, with one page of each cache."""
    architecture = model.architecture
    batch_tokens = options.max_batch_tokens or BATCH_TOKENS[kernels.device.type]
    capacity = Capacity(
        rows=min(MAX_ROWS, batch_tokens),
        max_context=options.max_context or architecture.max_positions,
        max_batch_tokens=batch_tokens,
        kv_pages=1,
        kv_page_tokens=PAGE_TOKENS,
        adapter_slots=1,
        adapter_pages=1,
        adapter_page_bytes=MIN_ADAPTER_PAGE,
        recurrent=architecture.recurrent,
        bidirectional=not architecture.causal,
        stages=model.parallel.stages,
        restart_length=_restart_length(architecture),
    )
    if architecture.vision is None:
        return capacity
    # A token costs the tower about what it costs the decoder.
    image_tokens = max(architecture.vision.tiling.usual_tokens, batch_tokens // 2)
    return replace(capacity, feature_pages=1, image_tokens=image_tokens)


def _restart_length(architecture: Architecture) -> int:
    thresholds = [rope.threshold for rope in architecture.ropes if rope.restarts and rope.threshold]
    return min(thresholds, default=0)


def _free_gpu_memory(runner: Runner) -> int:
    """What is left after the activations of the largest step, as measured."""
    torch.cuda.reset_peak_memory_stats()
    run_largest_step(runner)
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return max(0, free - activations - int(GPU_RESERVE * total))


def _agree_on_budget(model: Model, kernels: Kernels, options: RunnerOptions, capacity: Capacity, free: int) -> Budget:
    """The scheduler hands out one set of pages for all ranks, so they all size their caches for the tightest."""
    parallel = model.parallel
    return Budget(
        device=kernels.device.type,
        free=parallel.minimum(free),
        kv=kv_cache.agree_on_sizes(model, capacity),
        asked_for_kv=_least_asked(parallel, options.kv_memory),
        asked_for_adapters=_least_asked(parallel, options.adapter_memory),
        neighbours=parallel.maximum(options.neighbours),
    )


def _least_asked(parallel: Parallel, size: int) -> int:
    """The least size that any rank was given, or 0 if none was given one."""
    least = parallel.minimum(size or LARGER_THAN_ANY_SIZE)
    return 0 if least == LARGER_THAN_ANY_SIZE else least


def _feature_pages(largest_tile: int, page_bytes: int, asked: int, free: int) -> int:
    least = math.ceil(largest_tile / PAGE_TOKENS)
    default = max(least, int(IMAGE_SHARE * free) // page_bytes)
    pages = asked // page_bytes if asked else default
    if pages < least or pages * page_bytes > free:
        raise StartupError(
            f"--image-memory must be from {exact_size(least * page_bytes)}, which the largest tile takes, "
            f"to the {exact_size(free)} that is free"
        )
    log.info("Image features: %s for %d tokens.", format_size(pages * page_bytes), pages * PAGE_TOKENS)
    return pages


def _default_adapter_memory(budget: Budget) -> int:
    left_by_kv = budget.free - budget.asked_for_kv
    return int(min(ADAPTER_SHARE[budget.device] * budget.own_share, left_by_kv / 2))


def _default_kv_memory(budget: Budget, capacity: Capacity, adapter_memory: int) -> int:
    left_by_adapters = budget.free - adapter_memory
    return int(
        min(KV_SHARE[budget.device] * budget.own_share, left_by_adapters, kv_cache.most_useful(capacity, budget.kv))
    )


def _with_adapter_pool(capacity: Capacity, memory: int) -> Capacity:
    page_bytes = MIN_ADAPTER_PAGE
    while page_bytes * MAX_ADAPTER_PAGES < memory:
        page_bytes *= 2
    pages = memory // page_bytes
    if not pages:
        raise StartupError(f"--adapter-memory must be at least {format_size(MIN_ADAPTER_PAGE)}")
    return replace(capacity, adapter_slots=min(MAX_SLOTS, pages), adapter_pages=pages, adapter_page_bytes=page_bytes)


def _report(capacity: Capacity, budget: Budget, full_context: int) -> None:
    log.info(
        "KV cache: %s for %d tokens. Adapter pool: %s. Context: %d tokens. Step: %d tokens.",
        format_size(capacity.kv_pages * budget.kv.page),
        capacity.kv_pages // capacity.groups * PAGE_TOKENS,
        format_size(capacity.adapter_pages * capacity.adapter_page_bytes),
        capacity.max_context,
        capacity.max_batch_tokens,
    )
    kv_cache.report(capacity, budget.kv)
    if capacity.max_context < full_context:
        log.warning(
            "The KV cache limits the context to %d of the model's %d tokens.", capacity.max_context, full_context
        )
