"""An executor's work: dial the scheduler, join a replica, load its share of the model, then run plans."""

import gc
import logging
import os
import socket
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from lorakeet.common.config import ExecutorConfig
from lorakeet.common.errors import StartupError, first_line
from lorakeet.common.lifecycle import notify
from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.process.caches import RunnerOptions
from lorakeet.executor.process.device import pin_device
from lorakeet.executor.process.lifecycle import Lifecycle
from lorakeet.executor.process.link import Link
from lorakeet.executor.process.loader import load_runner
from lorakeet.executor.step.outputs import Outcome
from lorakeet.executor.step.runner import Runner
from lorakeet.link import wire
from lorakeet.link.shared_memory import ReceivedMemory, SharedMemoryReader
from lorakeet.loading.identity import identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from lorakeet.protos import executor_pb2 as pb

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """This executor's place among those that were started together, in all and on this host."""

    name: str = ""
    rank: int = 0
    size: int = 0
    local_rank: int = 0
    local_size: int = 0

    @classmethod
    def from_torchrun(cls) -> "Launch":
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls()
        name = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
        return cls(
            name, *(int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        )


def run_executor(config: ExecutorConfig, life: Lifecycle, launch: Launch) -> NoReturn:
    link = None
    try:
        link = Link(config)
        runner, shared = _start(config, link, life, launch)
        gc.freeze()  # Otherwise each full collection walks all of torch, in the middle of a step.
        finished = time.perf_counter()
        life.ask_to_leave = partial(link.send, partial(pb.AttachRequest, leave=True))
        while True:
            plan, pieces = link.receive()
            started = time.perf_counter()
            outcome = runner.execute(plan, shared or ReceivedMemory(pieces))
            idle, finished = started - finished, time.perf_counter()
            link.send(partial(_answer, outcome, idle, finished - started))
    except (StartupError, MemoryError, OSError, torch.OutOfMemoryError) as error:
        if life.ask_to_leave:
            log.exception("A step failed.")
        else:
            life.failure = str(error) if isinstance(error, StartupError) else first_line(error)
            if link:
                link.report_failure(life.failure)
    except Exception as error:
        # A peer's death shows as an error in a collective, and its own log has the cause.
        by_peer = isinstance(error, torch.distributed.DistError) or "gloo" in str(error)
        log.error("The executor failed: %s", first_line(error), exc_info=not by_peer)
    life.end()


def _start(
    config: ExecutorConfig, link: Link, life: Lifecycle, launch: Launch
) -> tuple[Runner, SharedMemoryReader | None]:
    settings = link.settings()
    device = pin_device(config.device, launch.local_rank)
    found = settings.model_path if Path(settings.model_path).exists() else settings.model
    spec = ModelSpec.from_pretrained(config.model or found, "auto" if config.model else settings.load_format)
    dtype = settings.dtype if config.dtype == "auto" else config.dtype
    shards = plan_shards(spec, settings.tensor_parallel, len(settings.stage_layers), settings.stage_layers)
    if launch.size % len(shards):
        raise StartupError(
            f"WORLD_SIZE is {launch.size}, which is not a multiple of a replica's {len(shards)} executors"
        )

    shared = SharedMemoryReader.open(settings.shared_memory, settings.run)
    join = pb.Join(run=settings.run, host=socket.gethostname(), pid=os.getpid(), shares_memory=shared is not None)
    join.identity.update(identify(spec, dtype))
    if launch.size:
        join.group, join.rank = f"{launch.name}/{launch.rank // len(shards)}", launch.rank % len(shards)
    if listener := link.listen_for_peers() if len(shards) > 1 else None:
        join.rendezvous = "{}:{}".format(*listener.getsockname())
    link.attach(join, partial(notify, "READY=1"), life.end)
    assignment = link.receive()
    parallel = Parallel(shards, assignment.rank)
    if listener:
        parallel.connect(listener, assignment.rendezvous, torch.device(device.partition(":")[0]))

    options = RunnerOptions(
        max_context=settings.max_context,
        max_batch_tokens=settings.max_batch_tokens,
        kv_memory=config.kv_memory or settings.kv_memory,
        adapter_memory=config.adapter_memory or settings.adapter_memory,
        image_memory=settings.image_memory,
        quantize=settings.quantize,
        fp8_cache=settings.fp8_cache,
        draft_tokens=settings.draft_tokens,
        draft_model=settings.draft_model,
        neighbours=launch.local_size or assignment.neighbours,
    )
    runner = load_runner(parallel, config.kernels, device, dtype, options)
    report = pb.Capacity(**vars(runner.capacity), device=device, kernels=runner.kernels.name)
    link.send(partial(pb.AttachRequest, capacity=report))
    return runner, shared


def _answer(outcome: Outcome, idle_seconds: float, busy_seconds: float) -> pb.AttachRequest:
    result = outcome.result()
    result.idle_seconds, result.busy_seconds = idle_seconds, busy_seconds
    return pb.AttachRequest(result=wire.encode_result(result))
