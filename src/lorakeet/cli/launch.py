"""Starts the scheduler in this process, and for `serve` its executors beside it."""

import fcntl
import os
import resource
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakeet.common.config import ExecutorConfig, SchedulerConfig

if TYPE_CHECKING:
    from lorakeet.scheduler.supervisor import Supervisor

SCRATCH_PREFIX = "lorakeet-run-"
WhileServing = Callable[[str], Awaitable[None]]


def default_socket() -> str:
    return f"unix:{os.environ.get('XDG_RUNTIME_DIR') or tempfile.gettempdir()}/lorakeet-{os.getuid()}/executor.sock"


def serve(settings: Mapping[str, Any], device: str, kernels: str, while_serving: WhileServing | None = None) -> None:
    """`settings` are SchedulerConfig's fields."""
    from lorakeet.scheduler.supervisor import Supervisor

    with _scratch_folder() as scratch:
        config = SchedulerConfig(**{**settings, "state_dir": settings.get("state_dir") or scratch / "state"})
        address, secret = f"unix:{scratch}/executor.sock", config.executor_secret_file
        own = ExecutorConfig(address, secret, device=device, kernels=kernels, grace_period=config.grace_period)
        # Started before the slow imports, so that all processes do theirs at once.
        with closing(
            Supervisor(own, config.replicas * config.tensor_parallel * config.pipeline_parallel)
        ) as supervisor:
            _run(replace(config, executor_listen=(address, *config.executor_listen)), supervisor, while_serving)


def run_scheduler(settings: Mapping[str, Any]) -> None:
    with ExitStack() as stack:
        state_dir = settings.get("state_dir") or stack.enter_context(_scratch_folder()) / "state"
        _run(SchedulerConfig(**{**settings, "state_dir": state_dir}), None, None)


def _run(config: SchedulerConfig, supervisor: "Supervisor | None", while_serving: WhileServing | None) -> None:
    import torch
    import uvloop

    from lorakeet.scheduler.process import Scheduler

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The scheduler never touches a GPU.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    torch.set_num_threads(1)  # The cores are the executors'.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each client's connection is one.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(Scheduler(config, supervisor).run(while_serving))


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A private folder, locked while in use. Those that killed servers left behind are removed here."""
    # It holds a Unix socket, whose path must be short.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 64 else "/tmp"
    for stale in Path(parent).glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError), (stale / "in-use").open() as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(stale)
    with (
        tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent) as name,
        (Path(name) / "new").open("w") as marker,
    ):
        fcntl.flock(marker, fcntl.LOCK_EX)
        (Path(name) / "new").rename(Path(name) / "in-use")
        yield Path(name)
