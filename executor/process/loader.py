"""From a shard of a model and the operator's choices to a runner that is ready."""

import logging
import math

import torch
from tqdm import tqdm

from lorakeet.common.errors import StartupError
from lorakeet.common.sizes import available_host_memory, format_size
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.model.weights import Weights
from lorakeet.executor.process.caches import RunnerOptions, start_runner
from lorakeet.executor.process.device import open_kernels
from lorakeet.executor.step.runner import Runner
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.interface import Kernels
from lorakeet.loading.checkpoint import torch_dtype
from lorakeet.loading.eagle import read_draft
from lorakeet.loading.source import weight_files
from lorakeet.loading.spec import HEAD, Module
from lorakeet.models.sharding import Shard

log = logging.getLogger(__name__)


def load_runner(parallel: Parallel, kernels_choice: str, device: str, dtype: str, options: RunnerOptions) -> Runner:
    shard, spec = parallel.shard, parallel.shard.spec
    if options.max_context and not 2 <= options.max_context <= spec.max_positions:
        raise StartupError(f"--max-context {options.max_context} must be from 2 to the model's {spec.max_positions}")
    kernels = open_kernels(kernels_choice, device, torch_dtype(dtype), options.neighbours)
    draft = read_draft(options.draft_model, spec) if options.draft_model else None
    kernels.records = spec.generates and draft is None
    modules = [module for name, module in spec.modules.items() if shard.holds(name)]
    modules = [m for m in modules if m.name != HEAD or (spec.generates and not (spec.tied and shard.is_first))]
    _check_room(shard, modules, kernels, options)
    share = f" Layers {shard.layers.start} to {shard.layers.stop - 1}, part {shard.rank + 1} of {shard.size}."
    log.info("Loading the model as %s on %s.%s", dtype, device, share * (parallel.stages * shard.size > 1))
    with tqdm(total=len(modules), desc="Loading weights", leave=False, disable=None, delay=2) as bar:
        formats = {"quantize": options.quantize, "fp8_cache": options.fp8_cache}
        weights = Weights(kernels, parallel, draft_tokens=options.draft_tokens, on_module=bar.update, **formats)
        model = Model(weights, draft)
    if weights.checkpoint.has_kv_scales != options.fp8_cache:
        missing = "has no KV scales, so the FP8 cache uses 1"
        log.info(
            "The checkpoint %s.", missing if options.fp8_cache else "has KV scales, which only --kv-dtype fp8 needs"
        )
    if isinstance(kernels, NativeKernels):
        torch.set_num_threads(1)  # A second pool would spin on the kernels' cores.
    return start_runner(model, kernels, options)


def _check_room(shard: Shard, modules: list[Module], kernels: Kernels, options: RunnerOptions) -> None:
    """By the least that the weights can take, so that a hopeless load ends in a message and not in a kill."""
    spec = shard.spec
    width: float = 1 if options.quantize else min(kernels.dtype.itemsize, torch_dtype(spec.dtype).itemsize)
    if spec.quantization or spec.source.format == "gguf":
        stored = sum(file.stat().st_size for file in weight_files(spec.source) if file.exists())
        width = min(width, stored / sum(math.prod(module.weight_shape) for module in spec.modules.values()))
    needed = int(width * sum(math.prod(module.weight_shape) for module in modules) / shard.size)
    free = torch.cuda.mem_get_info()[0] if kernels.device.type == "cuda" else available_host_memory()
    if needed > free:
        raise StartupError(
            f"the model is too large for memory: its weights need {format_size(needed)}, and {format_size(free)} is "
            "free; use --quantize int8, a quantized checkpoint, or --tensor-parallel over more GPUs"
        )
