"""An executor that `lorakeet serve` starts. Its arguments are its config, its log level, its index and their count."""

import ctypes
import json
import signal
import sys

from lorakeet.common.config import ExecutorConfig
from lorakeet.common.logs import set_up_logging
from lorakeet.executor.process.lifecycle import Lifecycle

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # It reaches even a process that is stopped.
    config, (level, index, count) = ExecutorConfig(**json.loads(sys.argv[1])), map(int, sys.argv[2:])
    life = Lifecycle(supervised=True, grace_period=config.grace_period)
    set_up_logging(f"executor {index}" if count > 1 else "executor", level)
    from lorakeet.executor.process.process import Launch, run_executor

    run_executor(config, life, Launch("serve", index, count, index, count))
