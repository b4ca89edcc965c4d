"""An executor's life: dial the scheduler, load the model, report, then run plans until the link closes."""

import gc
import logging
import os
import socket
import time
from functools import partial

import torch
from tqdm import tqdm

from lorakeet import wire
from lorakeet.checkpoint import torch_dtype
from lorakeet.config import PROTOCOL_VERSION, ExecutorConfig
from lorakeet.errors import StartupError, first_line
from lorakeet.executor.caches import Wishes, start_runner
from lorakeet.executor.device import open_kernels, pin_device
from lorakeet.executor.link import Link, LinkClosedError
from lorakeet.executor.models.llama import Llama
from lorakeet.executor.parallel import Parallel
from lorakeet.executor.runner import Outcome, Runner
from lorakeet.executor.weights import Weights
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.protos import executor_pb2 as pb
from lorakeet.shared_memory import SharedMemoryReader
from lorakeet.spec import ModelSpec

log = logging.getLogger(__name__)


def run_executor(config: ExecutorConfig) -> None:
    link = Link(config.scheduler)
    try:
        try:
            runner, report = _start(config, link.settings())
        except (StartupError, MemoryError, OSError, torch.OutOfMemoryError) as error:
            failure = first_line(error) if not isinstance(error, StartupError) else str(error)
            link.send(partial(pb.AttachRequest, failure=failure))
            raise StartupError(failure) from error
        gc.freeze()  # Otherwise each full collection walks all of torch, in the middle of a step.
        link.send(partial(pb.AttachRequest, capacity=report))
        finished = time.perf_counter()
        while True:
            plan = link.next_plan()
            started = time.perf_counter()
            outcome = runner.execute(plan)
            idle, finished = started - finished, time.perf_counter()
            link.send(partial(_answer, outcome, idle, finished - started))
    except LinkClosedError as closed:
        if closed.args:
            raise StartupError(f"the scheduler closed the link: {closed}") from closed
    finally:
        link.close()


def load_runner(spec: ModelSpec, kernels_choice: str, device: str, dtype: str, wishes: Wishes, memory: str) -> Runner:
    if wishes.max_context and not 2 <= wishes.max_context <= spec.max_positions:
        raise StartupError(f"--max-context {wishes.max_context} must be from 2 to the model's {spec.max_positions}")
    kernels = open_kernels(kernels_choice, device, torch_dtype(dtype))
    log.info("Loading the model as %s on %s.", dtype, device)
    with tqdm(total=len(spec.modules) - spec.tied, desc="Loading weights", leave=False, disable=None, delay=2) as bar:
        weights = Weights(spec, kernels, Parallel(range(spec.layers)), bar.update)
        model = Llama(weights, wishes.max_context or spec.max_positions)
    if isinstance(kernels, NativeKernels):
        torch.set_num_threads(1)  # A second pool would spin on the kernels' cores.
    return start_runner(model, kernels, wishes, SharedMemoryReader(memory))


def _start(config: ExecutorConfig, settings: pb.Settings) -> tuple[Runner, pb.Capacity]:
    if settings.protocol_version != PROTOCOL_VERSION:
        raise StartupError(
            f"the scheduler speaks protocol {settings.protocol_version} and this executor {PROTOCOL_VERSION}; "
            "run the same release of both"
        )
    device = pin_device(config.device)
    spec = ModelSpec.from_pretrained(config.model or settings.model)
    dtype = settings.dtype if config.dtype == "auto" else config.dtype
    sizes = config.kv_memory or settings.kv_memory, config.adapter_memory or settings.adapter_memory
    wishes = Wishes(settings.max_context, settings.max_batch_tokens, *sizes)
    runner = load_runner(spec, config.kernels, device, dtype, wishes, settings.shared_memory)
    report = pb.Capacity(**vars(runner.capacity), fingerprint=spec.fingerprint(dtype), kernels=runner.kernels.name)
    report.host, report.pid, report.device = socket.gethostname(), os.getpid(), device
    return runner, report


def _answer(outcome: Outcome, idle_seconds: float, busy_seconds: float) -> pb.AttachRequest:
    result = outcome.result()
    result.idle_seconds, result.busy_seconds = idle_seconds, busy_seconds
    return pb.AttachRequest(result=wire.encode_result(result))
