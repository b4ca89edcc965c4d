"""An executor's life: dial the scheduler, load the model, report, then run plans until the link closes."""

import gc
import os
import socket
import time
from functools import partial

import torch

from lorakeet import wire
from lorakeet.config import PROTOCOL_VERSION, ExecutorConfig
from lorakeet.errors import StartupError, first_line
from lorakeet.executor.caches import Wishes
from lorakeet.executor.device import pin_device
from lorakeet.executor.link import Link, LinkClosedError
from lorakeet.executor.loader import load_runner
from lorakeet.executor.runner import Outcome, Runner
from lorakeet.protos import executor_pb2 as pb
from lorakeet.spec import ModelSpec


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


def _start(config: ExecutorConfig, settings: pb.Settings) -> tuple[Runner, pb.Capacity]:
    if settings.protocol_version != PROTOCOL_VERSION:
        raise StartupError(
            f"the scheduler speaks protocol {settings.protocol_version} and this executor {PROTOCOL_VERSION}; "
            "run the same release of both"
        )
    device = pin_device(config.device)
    spec = ModelSpec.from_pretrained(config.model or settings.model, settings.load_format)
    dtype = settings.dtype if config.dtype == "auto" else config.dtype
    sizes = config.kv_memory or settings.kv_memory, config.adapter_memory or settings.adapter_memory
    wishes = Wishes(
        settings.max_context,
        settings.max_batch_tokens,
        *sizes,
        settings.image_memory,
        settings.quantize,
        settings.fp8_cache,
    )
    runner = load_runner(spec, config.kernels, device, dtype, wishes, settings.shared_memory)
    report = pb.Capacity(**vars(runner.capacity), fingerprint=spec.fingerprint(dtype), kernels=runner.kernels.name)
    report.host, report.pid, report.device = socket.gethostname(), os.getpid(), device
    return runner, report


def _answer(outcome: Outcome, idle_seconds: float, busy_seconds: float) -> pb.AttachRequest:
    result = outcome.result()
    result.idle_seconds, result.busy_seconds = idle_seconds, busy_seconds
    return pb.AttachRequest(result=wire.encode_result(result))
