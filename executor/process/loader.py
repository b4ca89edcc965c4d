"""From a shard of a model and the operator's choices to a runner that is ready."""

import ctypes
import itertools
import logging

import torch
from tqdm import tqdm

from lorakeet.common.errors import StartupError
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.model.weights import Weights
from lorakeet.executor.process.caches import fit_capacity
from lorakeet.executor.process.device import open_kernels
from lorakeet.executor.process.options import RunnerOptions
from lorakeet.executor.process.room import WeightSizes, check_room, least_size, loaded_modules
from lorakeet.executor.process.warm_up import warm_up
from lorakeet.executor.step.runner import Runner
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.interface import Kernels
from lorakeet.loading.checkpoint import Checkpoint, torch_dtype
from lorakeet.loading.eagle import read_draft
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.architecture import Architecture
from lorakeet.models.sharding import Shard

log = logging.getLogger(__name__)

# Memory that is given back must be faulted in again, so that is not done for every module.
MODULES_BETWEEN_TRIMS = 16


def load_runner(
    spec: ModelSpec, parallel: Parallel, kernels_choice: str, device: str, dtype: str, options: RunnerOptions
) -> Runner:
    check_context(options.max_context, spec.architecture)
    kernels = open_kernels(
        kernels_choice, device, torch_dtype(dtype), options.neighbours, options.place, options.tuning_file
    )
    log.info("Loading the model as %s on %s.%s", dtype, device, _describe_share(parallel))
    model = _load_model(spec, parallel, kernels, options)
    if isinstance(kernels, NativeKernels):
        torch.set_num_threads(1)  # A second pool would spin on the kernels' cores.
    _give_back_freed_memory()
    runner = Runner(model, kernels, fit_capacity(model, kernels, options))
    warm_up(runner)
    return runner


def check_context(max_context: int, architecture: Architecture) -> None:
    if max_context and not 2 <= max_context <= architecture.max_positions:
        raise StartupError(f"--max-context {max_context} must be from 2 to the model's {architecture.max_positions}")


def _load_model(spec: ModelSpec, parallel: Parallel, kernels: Kernels, options: RunnerOptions) -> Model:
    draft = read_draft(options.draft_model, spec) if options.draft_model else None
    # An embedding model's steps are all unlike, and a draft's inputs are copied out by torch.
    kernels.records = spec.architecture.generates and draft is None
    checkpoint = _open_checkpoint(spec, parallel.shard, kernels, options)
    sizes = WeightSizes(checkpoint, kernels)
    needed = sizes.of_shard(parallel.shard)
    if draft and parallel.leads:
        needed += sizes.of_draft(draft, parallel.shard)
    check_room(needed, kernels)
    _report_unused(spec, checkpoint, options)
    total = len(loaded_modules(parallel.shard))
    with tqdm(total=total, desc="Loading weights", leave=False, disable=None, delay=2) as progress:
        started = itertools.count(1)

        def start_module() -> None:
            if next(started) % MODULES_BETWEEN_TRIMS == 0:
                _give_back_freed_memory()
            progress.update()

        weights = Weights(
            checkpoint,
            kernels,
            parallel,
            fp8_cache=options.fp8_cache,
            draft_tokens=options.draft_tokens,
            on_module=start_module,
        )
        return Model(weights, draft)


def _give_back_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading's temporaries took. Other C libraries need no asking."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)


def _open_checkpoint(spec: ModelSpec, shard: Shard, kernels: Kernels, options: RunnerOptions) -> Checkpoint:
    try:
        return Checkpoint(spec, options.quantize)
    except StartupError:
        check_room(least_size(spec, shard, options.quantize), kernels)  # Mending its files would then be in vain.
        raise


def _describe_share(parallel: Parallel) -> str:
    shard = parallel.shard
    if parallel.stages == shard.size == 1:
        return ""
    return f" Layers {shard.layers.start} to {shard.layers.stop - 1}, part {shard.rank + 1} of {shard.size}."


def _report_unused(spec: ModelSpec, checkpoint: Checkpoint, options: RunnerOptions) -> None:
    if spec.unread_options:
        log.info("The model's config has fields that its family does not read: %s.", ", ".join(spec.unread_options))
    unserved = spec.architecture.unserved_inputs
    if unserved:
        log.info("Only the text half of the checkpoint is served, so it reads no %s.", " or ".join(unserved))
    has_kv_scales = bool(checkpoint.kv_scales.stored)
    if options.fp8_cache and not has_kv_scales:
        log.info("The checkpoint has no KV scales, so the FP8 cache uses 1.")
    if has_kv_scales and not options.fp8_cache:
        log.info("The checkpoint has KV scales, which only --kv-dtype fp8 needs.")
