"""What `lorakeet doctor` finds out. It makes the checks of a server's start-up that need no weights."""

import math
from dataclasses import dataclass

import torch

from lorakeet.common.errors import StartupError
from lorakeet.common.sizes import format_size
from lorakeet.executor.process import room
from lorakeet.executor.process.caches import KV_SHARE
from lorakeet.executor.process.device import open_kernels, pin_device
from lorakeet.executor.process.loader import check_context
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.interface import FP8_CACHE, Kernels
from lorakeet.loading.checkpoint import Checkpoint, torch_dtype
from lorakeet.loading.preview import Preview, preview
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.text.tokenizer import Tokenizers

SHORT_REQUEST = 1024  # tokens


@dataclass(frozen=True)
class Question:
    """Each field is the flag of the same name."""

    model: str
    revision: str | None
    load_format: str
    dtype: str
    quantize: str | None
    kv_dtype: str
    max_context: int | None
    tensor_parallel: int
    pipeline_parallel: int
    device: str
    kernels: str


@dataclass(frozen=True)
class ModelFacts:
    family: str
    format: str
    parameters: int
    context_tokens: int
    has_chat_template: bool
    download_bytes: int


@dataclass(frozen=True)
class Machine:
    device: str
    hardware: str
    kernels: str
    dtype: str
    free_bytes: int


@dataclass(frozen=True)
class Memory:
    """Each size is that of the executor where it is largest."""

    executors: int
    weight_bytes: int
    is_exact: bool  # Otherwise the weights' size is the least that the config allows.
    short_request_tokens: int
    short_request_bytes: int
    longest_request_tokens: int
    longest_request_bytes: int


@dataclass
class Diagnosis:
    """It has as many parts as were known when the first problem was met."""

    model: str
    served: bool = False
    problem: str = ""  # that would stop a server's start
    advice: str = ""
    facts: ModelFacts | None = None
    machine: Machine | None = None
    memory: Memory | None = None


def diagnose(question: Question) -> Diagnosis:
    diagnosis = Diagnosis(question.model)
    try:
        with preview(question.model, question.load_format, question.revision) as model:
            checkpoint = Checkpoint(model.spec, question.quantize or "") if model.lists_tensors else None
            diagnosis.facts = _describe_model(model)
            diagnosis.served = True

            dtype = model.spec.serving_dtype(question.dtype)
            executors = question.tensor_parallel * question.pipeline_parallel
            device = pin_device(question.device, offset=executors - 1)  # The last executor's GPU must be there too.
            kernels = open_kernels(question.kernels, device, torch_dtype(dtype))
            diagnosis.machine = _describe_machine(device, kernels, dtype)
            diagnosis.memory = _count_memory(question, model, checkpoint, kernels)
            diagnosis.advice = _judge(diagnosis.memory, kernels, needs_context=question.max_context is not None)
    except StartupError as error:
        diagnosis.problem = str(error)
    return diagnosis


def _describe_model(model: Preview) -> ModelFacts:
    spec = model.spec
    (whole,) = plan_shards(spec.architecture)
    return ModelFacts(
        family=spec.family.model_types[0],
        format=spec.source.format,
        parameters=sum(math.prod(module.weight_shape) for module in room.loaded_modules(whole)),
        context_tokens=spec.architecture.max_positions,
        has_chat_template=bool(Tokenizers(spec).base.chat_format.template),
        download_bytes=model.download_bytes,
    )


def _describe_machine(device: str, kernels: Kernels, dtype: str) -> Machine:
    hardware = f"threads: {torch.get_num_threads()}" if device == "cpu" else torch.cuda.get_device_name()
    name = f"native {kernels.name}" if isinstance(kernels, NativeKernels) else kernels.name
    return Machine(device, hardware, name, dtype, room.free_memory(kernels))


def _count_memory(question: Question, model: Preview, checkpoint: Checkpoint | None, kernels: Kernels) -> Memory:
    architecture = model.spec.architecture
    check_context(question.max_context or 0, architecture)
    shards = plan_shards(architecture, question.tensor_parallel, question.pipeline_parallel)
    if checkpoint:
        weights = max(map(room.WeightSizes(checkpoint, kernels).of_shard, shards))
    else:
        weights = max(room.least_size(model.spec, shard, question.quantize or "") for shard in shards)

    kv_dtype = FP8_CACHE if question.kv_dtype == "fp8" else kernels.dtype
    longest = question.max_context or architecture.max_positions
    short = min(SHORT_REQUEST, longest)

    def request_bytes(tokens: int) -> int:
        return max(room.request_size(shard, kernels, kv_dtype, tokens) for shard in shards)

    return Memory(
        executors=len(shards),
        weight_bytes=weights,
        is_exact=checkpoint is not None,
        short_request_tokens=short,
        short_request_bytes=request_bytes(short),
        longest_request_tokens=longest,
        longest_request_bytes=request_bytes(longest),
    )


def _judge(memory: Memory, kernels: Kernels, needs_context: bool) -> str:
    """A server shortens the context to what its KV cache holds, unless --max-context asks for a length."""
    sharing = memory.executors if kernels.device.type == "cpu" else 1
    room.check_room(memory.weight_bytes * sharing, kernels)
    left = room.free_memory(kernels) // sharing - memory.weight_bytes
    cache = int(KV_SHARE[kernels.device.type] * left)
    if memory.longest_request_bytes <= cache:
        requests = cache // max(1, memory.short_request_bytes)
        return f"It fits, with a default KV cache of up to {format_size(cache)}, or {requests:,} short requests."

    remedy = "raise --kv-memory" if memory.longest_request_bytes < left else "use --kv-dtype fp8 or --quantize"
    default_cache = f"the default KV cache of about {format_size(cache)}"
    if needs_context:
        raise StartupError(f"{default_cache} is too small for --max-context; lower that, or {remedy}")
    return f"It fits, but {default_cache} shortens its context; to avoid that, {remedy}."
