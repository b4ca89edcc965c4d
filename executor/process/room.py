"""Counts the memory that a model will take once loaded, so that a hopeless load ends in a message and not in a kill."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import torch

from lorakeet.common.config import NF4_ROUNDINGS
from lorakeet.common.errors import StartupError
from lorakeet.common.sizes import available_host_memory, format_size
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import PAGE_TOKENS
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.eagle import DraftCheckpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.loading.tensors import Stored
from lorakeet.models.modules import Fused, Kind, Module, members
from lorakeet.models.parts import Attention, GatedDeltaNet, ShortConv
from lorakeet.models.sharding import Shard

FLOAT_BYTES = torch.float32.itemsize  # Norms, biases and other small weights are held in float32.


class WeightSizes:
    """Sizes are in bytes. They leave out the back end's padding."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self._checkpoint = checkpoint
        self._keeps_scales_compact = kernels.keeps_scales_compact
        # Each back end has its own rule for the type in which it holds a matrix, so it is shown one of each.
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        self._packed_bytes = {dtype: kernels.pack(torch.zeros(1, 1, dtype=dtype)).data.itemsize for dtype in dtypes}

    def of_shard(self, shard: Shard) -> int:
        architecture = shard.architecture
        loaded = set(loaded_modules(shard))
        size = 0.0
        for product in _products(shard):
            modules = [module for module in product if module in loaded]
            stacked = [self._checkpoint.stored(module) for module in modules]
            for module, stored in zip(modules, stacked, strict=True):
                is_packed = module.kind is Kind.LINEAR or architecture.is_token_table(module)
                value_bytes = self._matrix_bytes(stored, stacked) if is_packed else FLOAT_BYTES
                size += _module_size(module, value_bytes) * shard.fraction_of(module)
        return int(size)

    def of_draft(self, checkpoint: DraftCheckpoint, shard: Shard) -> int:
        """A draft is never quantized or divided."""
        draft = checkpoint.draft
        size = 0.0
        for unit in draft.units():
            for module in members(unit):
                dtype = checkpoint.tensors[module.weight_name].read_dtype
                value_bytes = FLOAT_BYTES if module.kind is Kind.NORM else self._packed_bytes[dtype]
                size += _module_size(module, value_bytes)

        shard_has_whole_embedding = shard.is_first and shard.size == 1
        if not draft.has_own_embedding and not shard_has_whole_embedding:
            embedding = draft.target.embedding
            size += _module_size(embedding, self._packed_bytes[self._checkpoint.stored(embedding).read_dtype])
        return int(size)

    def _matrix_bytes(self, stored: Stored, stacked: Sequence[Stored]) -> float:
        """What each value takes. `stacked` are the matrices of its fused layer, with itself."""
        if self._keeps_scales_compact and stored.compact_bytes is not None:
            return stored.compact_bytes
        if stored.quantized_bytes is not None:
            return stored.quantized_bytes
        if any(other.quantized_bytes is not None for other in stacked):  # Then each is packed by itself.
            return self._packed_bytes[stored.read_dtype]
        return self._packed_bytes[reduce(torch.promote_types, (other.read_dtype for other in stacked))]


def _products(shard: Shard) -> Iterator[Sequence[Module]]:
    """The modules that are packed together."""
    for unit in shard.architecture.units:
        if isinstance(unit, Fused):
            yield unit.modules
        else:
            yield from ([stored] for stored in shard.stored_modules(unit))


def loaded_modules(shard: Shard) -> list[Module]:
    architecture = shard.architecture
    shares_embedding = architecture.tied and shard.is_first
    loads_head = architecture.generates and not shares_embedding
    modules = [module for module in shard.modules.values() if loads_head or module is not architecture.head]
    return [stored for module in modules for stored in shard.stored_modules(module)]


def least_size(spec: ModelSpec, shard: Shard, quantize: str) -> int:
    """The least that a shard's weights can take, by the config alone."""
    if spec.quantization or spec.source.format == "gguf" or quantize in NF4_ROUNDINGS:
        value_bytes = 0.5
    elif quantize:
        value_bytes = 1
    else:
        value_bytes = 2
    return int(sum(_module_size(module, value_bytes) * shard.fraction_of(module) for module in loaded_modules(shard)))


def request_size(shard: Shard, kernels: Kernels, kv_dtype: torch.dtype, tokens: int) -> int:
    """What one request of this length keeps in a shard's KV cache, by the architecture alone."""
    stack = shard.architecture.stack
    size = 0
    for index in shard.layers:
        scope = stack.scope_of(index)
        for residual in stack.layers[index]:
            part = residual.branch
            if isinstance(part, Attention) and shard.kv_sharing(part, scope).stores:
                heads = part.heads.of_one_rank(shard.size)
                page = math.prod(kernels.kv_page_shape(heads.kv, heads.dim)) * kv_dtype.itemsize
                kept = min(tokens, part.window) if part.window and part.causal else tokens
                size += page * ceil_div(kept, PAGE_TOKENS)
            elif isinstance(part, ShortConv):
                size += _kept_inputs(part.convolution(scope), shard, kernels) * ceil_div(tokens, PAGE_TOKENS)
            elif isinstance(part, GatedDeltaNet):
                matrices = part.value_heads // shard.size * part.key_dim * part.value_dim * FLOAT_BYTES
                size += matrices + _kept_inputs(part.convolution(scope), shard, kernels)
    return size


def _kept_inputs(convolution: Module, shard: Shard, kernels: Kernels) -> int:
    channels = convolution.outputs * shard.fraction_of(convolution)
    return int(max(1, convolution.inputs - 1) * channels) * kernels.activation_dtype.itemsize


def free_memory(kernels: Kernels) -> int:
    if kernels.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info()
        return free
    return available_host_memory()


def check_room(needed: int, kernels: Kernels) -> None:
    free = free_memory(kernels)
    if needed > free:
        raise StartupError(
            f"the model is too large for memory: its weights need {format_size(needed)}, and {format_size(free)} is "
            "free; use --quantize int8 or nf4, a checkpoint that stays quantized (such as GGUF's Q4_K_M or Q4_0), "
            "or --tensor-parallel over more GPUs"
        )


def _module_size(module: Module, value_bytes: float) -> float:
    size = math.prod(module.weight_shape) * value_bytes
    if module.has_bias:
        size += module.outputs * FLOAT_BYTES
    return size
