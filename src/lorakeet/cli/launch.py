"""Starts the scheduler in this process, and beside it the executors of `serve` and the gateway of --http."""

import os
import resource
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakeet.common.config import ExecutorConfig, SchedulerConfig
from lorakeet.common.errors import StartupError
from lorakeet.common.extras import require_extra
from lorakeet.common.lifecycle import heavy_imports
from lorakeet.common.scratch import scratch_folder

if TYPE_CHECKING:
    from lorakeet.scheduler.gateway_process import GatewayProcess
    from lorakeet.scheduler.supervisor import Supervisor

# How long a busy thread keeps the interpreter's lock from the event loop, which lets go of it at each gRPC operation.
THREAD_SWITCH_SECONDS = 0.0005

WhileServing = Callable[[str], Awaitable[None]]
"""Is called with the server's address once it is ready. The server stops when the call returns."""


def default_socket() -> str:
    """Returns where a scheduler and an executor that are started separately meet, unless told otherwise."""
    parent = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    return f"unix:{parent}/lorakeet-{os.getuid()}/executor.sock"


def serve(
    settings: Mapping[str, Any],
    device: str,
    kernels: str,
    while_serving: WhileServing | None = None,
    tuning: str | None = None,
) -> None:
    """Runs a scheduler with its executors as child processes. `settings` are SchedulerConfig's fields."""
    from lorakeet.scheduler.supervisor import Supervisor

    _ignore_early_reloads()
    _check_fleet_settings(settings)
    with scratch_folder() as scratch:
        private_socket = f"unix:{scratch}/executor.sock"
        config = _scheduler_config(settings, scratch)
        config = replace(config, executor_listen=(private_socket, *config.executor_listen))
        executor_config = ExecutorConfig(
            scheduler=private_socket,
            executor_secret_file=config.executor_secret_file,
            device=device,
            kernels=kernels,
            tuning=tuning,
            grace_period=config.grace_period,
        )
        executor_count = config.replicas * config.tensor_parallel * config.pipeline_parallel
        # The children start before the scheduler's slow imports, so that all processes do theirs at once.
        with _gateway(config) as gateway, closing(Supervisor(executor_config, executor_count)) as supervisor:
            _run(config, supervisor, gateway, while_serving)


def run_scheduler(settings: Mapping[str, Any]) -> None:
    """Runs a scheduler whose executors are started by someone else. `settings` are SchedulerConfig's fields."""
    _ignore_early_reloads()
    _check_fleet_settings(settings)
    with ExitStack() as stack:
        if settings.get("state_dir"):
            config = SchedulerConfig(**settings)
        else:
            config = _scheduler_config(settings, stack.enter_context(scratch_folder()))
        gateway = stack.enter_context(_gateway(config))
        _run(config, supervisor=None, gateway=gateway)


@contextmanager
def _gateway(config: SchedulerConfig) -> Iterator["GatewayProcess | None"]:
    """Runs the gateway for the length of the block, if --http asks for one."""
    if not config.http:
        if config.allowed_origins:
            raise StartupError("--allow-origin is for the gateway, so it needs --http")
        yield None
        return

    from lorakeet.scheduler.gateway_process import GatewayProcess

    require_extra("gateway", "the gateway")
    with scratch_folder() as scratch, closing(GatewayProcess(config, config.http, scratch)) as gateway:
        yield gateway


def _check_fleet_settings(settings: Mapping[str, Any]) -> None:
    if settings.get("metrics_adapter_names") and not settings.get("metrics_listen"):
        raise StartupError("--metrics-adapter-names adds a metric, so it needs --metrics-listen")
    if bool(settings.get("registry")) != bool(settings.get("adapter_store")):
        raise StartupError("--registry and --adapter-store go together, since servers must share both names and files")
    if settings.get("registry"):
        require_extra("fleet", "--registry")


def _ignore_early_reloads() -> None:
    """Makes SIGHUP harmless until the scheduler handles it. The executors inherit this."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _scheduler_config(settings: Mapping[str, Any], scratch: Path) -> SchedulerConfig:
    fields = dict(settings)
    if not fields.get("state_dir"):
        fields["state_dir"] = scratch / "state"
    return SchedulerConfig(**fields)


def _run(
    config: SchedulerConfig,
    supervisor: "Supervisor | None",
    gateway: "GatewayProcess | None",
    while_serving: WhileServing | None = None,
) -> None:
    with heavy_imports():
        import torch
        import uvloop

        from lorakeet.scheduler.process import Scheduler

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The scheduler never touches a GPU.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    torch.set_num_threads(1)  # The executors need the cores.
    sys.setswitchinterval(THREAD_SWITCH_SECONDS)
    _raise_open_file_limit()
    uvloop.run(Scheduler(config, supervisor, gateway).run(while_serving))


def _raise_open_file_limit() -> None:
    """Allows as many open files as the system does, because each client's connection is one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
