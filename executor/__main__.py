"""An executor that `lorakeet serve` starts as its child.

The arguments are the executor's config as JSON, the log level, this child's index, and the number of children.
"""

import json
import sys

from lorakeet.common.config import ExecutorConfig
from lorakeet.common.lifecycle import die_with_parent, heavy_imports
from lorakeet.common.logs import set_up_logging
from lorakeet.executor.process.launch import Launch
from lorakeet.executor.process.lifecycle import Lifecycle


def main() -> None:
    die_with_parent()
    config = ExecutorConfig(**json.loads(sys.argv[1]))
    log_level = int(sys.argv[2])
    index = int(sys.argv[3])
    count = int(sys.argv[4])

    lifecycle = Lifecycle(supervised=True, grace_period=config.grace_period)
    set_up_logging(f"executor {index}" if count > 1 else "executor", log_level)

    # This import takes seconds, during which the lifecycle already answers signals.
    with heavy_imports():
        from lorakeet.executor.process.process import run_executor

    launch = Launch(name="serve", rank=index, size=count, local_rank=index, local_size=count)
    run_executor(config, lifecycle, launch)


if __name__ == "__main__":
    main()
