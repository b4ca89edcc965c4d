"""Starts the scheduler in this process, and for `serve` an executor beside it."""

import fcntl
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lorakeet.config import ExecutorConfig, SchedulerConfig

SCRATCH_PREFIX = "lorakeet-run-"
WhileServing = Callable[[str], Awaitable[None]]


def default_socket() -> str:
    return f"unix:{os.environ.get('XDG_RUNTIME_DIR') or tempfile.gettempdir()}/lorakeet-{os.getuid()}/executor.sock"


def serve(settings: Mapping[str, Any], device: str, kernels: str, while_serving: WhileServing | None = None) -> None:
    """`settings` are SchedulerConfig's fields."""
    with _scratch_folder() as scratch:
        config = ExecutorConfig(f"unix:{scratch}/executor.sock", device=device, kernels=kernels)
        level = logging.getLogger("lorakeet").getEffectiveLevel()
        command = [sys.executable, "-P", "-m", "lorakeet.executor", json.dumps(vars(config)), str(level)]
        # Started before the slow imports, so that both processes do theirs at once. It exits when its input
        # closes, which happens however this process ends. Its own session keeps Ctrl-C from reaching it first.
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as child:
            try:
                run_scheduler(
                    {**settings, "state_dir": settings.get("state_dir") or scratch / "state"},
                    config.scheduler,
                    child,
                    while_serving,
                )
            finally:
                child.kill()


def run_scheduler(
    settings: Mapping[str, Any],
    executor_address: str,
    child: "subprocess.Popen[bytes] | None" = None,
    while_serving: WhileServing | None = None,
) -> None:
    import asyncio

    import torch
    import uvloop

    from lorakeet.scheduler.process import Scheduler

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The scheduler never touches a GPU.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    torch.set_num_threads(1)  # The cores are the executor's.

    async def child_exit() -> int:
        assert child
        while (status := child.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        return status

    with ExitStack() as stack:
        state_dir = settings.get("state_dir") or stack.enter_context(_scratch_folder()) / "state"
        config = SchedulerConfig(**{**settings, "state_dir": state_dir})
        uvloop.run(Scheduler(config, executor_address, child_exit if child else None).run(while_serving))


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
