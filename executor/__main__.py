"""The executor that `lorakeet serve` starts. It takes its config and log level, and exits when its input closes."""

import json
import os
import sys
import threading

from lorakeet.config import ExecutorConfig
from lorakeet.errors import StartupError
from lorakeet.logs import set_up_logging


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    set_up_logging("executor", int(sys.argv[2]))
    from lorakeet.executor.process import run_executor

    try:
        run_executor(ExecutorConfig(**json.loads(sys.argv[1])))
    except StartupError:
        sys.exit(1)  # The scheduler has the cause, and prints it.
