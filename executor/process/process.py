"""An executor's work: dial the scheduler, join a replica, load its share of the model, then run plans."""

import gc
import logging
import os
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from lorakeet.common.config import ExecutorConfig
from lorakeet.common.errors import StartupError, first_line
from lorakeet.common.lifecycle import notify
from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.process.copier import Copier
from lorakeet.executor.process.device import pin_device, torch_device
from lorakeet.executor.process.launch import Launch
from lorakeet.executor.process.lifecycle import Lifecycle
from lorakeet.executor.process.link import Link
from lorakeet.executor.process.loader import load_runner
from lorakeet.executor.process.options import RunnerOptions
from lorakeet.executor.process.timing import DeviceTimer, HostTimer, MakeResult
from lorakeet.executor.step.runner import Runner
from lorakeet.link import wire
from lorakeet.link.plan import AdapterHandles, Copied
from lorakeet.link.shared_memory import Memory, ReceivedMemory, SharedMemoryReader
from lorakeet.loading.identity import identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from lorakeet.protos import executor_pb2 as pb

log = logging.getLogger(__name__)


def run_executor(config: ExecutorConfig, lifecycle: Lifecycle, launch: Launch) -> NoReturn:
    """Runs the executor until something fails or the link closes. `lifecycle` then ends the process."""
    link = None
    try:
        link = Link(config)
        settings = link.wait_for_settings()
        shared_memory = SharedMemoryReader.open(settings.shared_memory, settings.run)
        device = pin_device(config.device, launch.local_rank)
        runner = _start(config, settings, launch, link, lifecycle, device, shares_memory=shared_memory is not None)
        copier = _make_copier(runner, link, shared_memory)
        capacity = replace(runner.capacity, background_copies=copier is not None)
        link.send(pb.AttachRequest(capacity=wire.encode_capacity(capacity, device=device, kernels=runner.kernels.name)))
        gc.freeze()  # Otherwise each full collection walks all of torch, in the middle of a step.
        lifecycle.start_serving(ask_to_leave=link.ask_to_leave)
        _run_plans(link, runner, copier, shared_memory)
    except (StartupError, MemoryError, OSError, torch.OutOfMemoryError) as error:
        if lifecycle.is_serving:
            log.exception("A step failed.")
        else:
            _report_failure_to_start(error, link, lifecycle)
    except Exception as error:
        # A peer's death shows as an error in a collective, and the peer's own log has the cause.
        caused_by_peer = isinstance(error, torch.distributed.DistError) or "gloo" in str(error)
        log.error("The executor failed: %s", first_line(error), exc_info=not caused_by_peer)
    lifecycle.end()


def _start(
    config: ExecutorConfig,
    settings: pb.Settings,
    launch: Launch,
    link: Link,
    lifecycle: Lifecycle,
    device: str,
    shares_memory: bool,
) -> Runner:
    """Joins a replica, and loads the shard that the scheduler assigns."""
    spec = _find_model(config, settings)
    dtype = settings.dtype if config.dtype == "auto" else config.dtype
    stages = len(settings.stage_layers)
    shards = plan_shards(
        spec.architecture, settings.tensor_parallel, stages, settings.stage_layers, settings.expert_parallel or 1
    )

    join = _join_message(launch, replica_size=len(shards))
    join.run = settings.run
    join.shares_memory = shares_memory
    join.identity.update(identify(spec, dtype))
    peer_listener = None
    if len(shards) > 1:
        peer_listener = link.listen_for_peers()
        host, port = peer_listener.getsockname()[:2]
        join.rendezvous = f"{host}:{port}"

    link.attach(join, on_serving=partial(notify, "READY=1"), on_close=lifecycle.end)
    assignment = link.receive_assignment()
    parallel = Parallel(shards, assignment.rank)
    if peer_listener:
        parallel.connect(peer_listener, assignment.rendezvous, torch_device(device))

    options = _runner_options(config, settings, launch, assignment)
    return load_runner(spec, parallel, config.kernels, device, dtype, options)


def _find_model(config: ExecutorConfig, settings: pb.Settings) -> ModelSpec:
    if config.model:
        return ModelSpec.from_pretrained(config.model, "auto")
    if Path(settings.model_path).exists():
        return ModelSpec.from_pretrained(settings.model_path, settings.load_format)
    # This host lacks the scheduler's files, but the operator may have given a Hugging Face id.
    return ModelSpec.from_pretrained(settings.model, settings.load_format, revision=settings.commit or None)


def _join_message(launch: Launch, replica_size: int) -> pb.Join:
    """Says who this executor is. The ranks of one launch form replicas in order."""
    if launch.size % replica_size:
        raise StartupError(
            f"WORLD_SIZE is {launch.size}, which is not a multiple of a replica's {replica_size} executors"
        )
    join = pb.Join(host=socket.gethostname(), pid=os.getpid())
    if launch.size:
        replica, rank = divmod(launch.rank, replica_size)
        join.group = f"{launch.name}/{replica}"
        join.rank = rank
    return join


def _runner_options(
    config: ExecutorConfig, settings: pb.Settings, launch: Launch, assignment: pb.Assignment
) -> RunnerOptions:
    neighbours = launch.local_size or assignment.neighbours
    if neighbours == 1:
        place = 0
    elif launch.local_rank < launch.local_size:
        place = launch.local_rank
    else:
        place = None  # Executors that were started one by one have no order.
    return RunnerOptions(
        max_context=settings.max_context,
        max_batch_tokens=settings.max_batch_tokens,
        kv_memory=config.kv_memory or settings.kv_memory,
        adapter_memory=config.adapter_memory or settings.adapter_memory,
        image_memory=settings.image_memory,
        quantize=settings.quantize,
        fp8_cache=settings.fp8_cache,
        draft_tokens=settings.draft_tokens,
        draft_model=settings.draft_model,
        neighbours=neighbours,
        place=place,
        tuning_file=Path(config.tuning) if config.tuning else None,
    )


def _report_failure_to_start(error: Exception, link: Link | None, lifecycle: Lifecycle) -> None:
    cause = str(error) if isinstance(error, StartupError) else first_line(error)
    lifecycle.failure = cause
    if link:
        link.report_failure(cause)


def _make_copier(runner: Runner, link: Link, shared_memory: SharedMemoryReader | None) -> Copier | None:
    """A CPU gets none: a copy beside a step would only take one of the step's cores."""
    if runner.kernels.device.type != "cuda":
        return None

    def memory_of(handles: AdapterHandles) -> Memory:
        return shared_memory or link.copy_tensors.take(handles.tensors)

    def report(copied: Copied) -> None:
        link.send(pb.AttachRequest(copied=wire.encode_copied(copied)))

    return Copier(runner.adapters, memory_of, report)


def _run_plans(link: Link, runner: Runner, copier: Copier | None, shared_memory: SharedMemoryReader | None) -> NoReturn:
    on_gpu = runner.kernels.device.type == "cuda"
    timer = DeviceTimer(runner) if on_gpu else HostTimer(runner)
    send = link.send_when_ready if on_gpu else link.send_later
    while True:
        plan, tensors, masks = link.receive_plan()
        for install in plan.copies:
            assert copier, "a plan has copies that this executor did not offer to make"
            copier.start(install)
        earlier_compiles = runner.late_compiles
        make_result = timer.execute(plan, shared_memory or ReceivedMemory(tensors), masks.get)
        send(partial(_result_message, make_result, late_compiles=runner.late_compiles - earlier_compiles))


def _result_message(make_result: MakeResult, late_compiles: int) -> pb.AttachRequest:
    """Waits for the device to finish the step, so it must not run on the thread that starts the next."""
    result = make_result()
    result.late_compiles = late_compiles
    return pb.AttachRequest(result=wire.encode_result(result))
