"""An executor's place among those that were started together, by torchrun or by `lorakeet serve`."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """The defaults describe an executor that was started alone."""

    name: str = ""  # the same for all executors of one launch
    rank: int = 0
    size: int = 0
    local_rank: int = 0  # among the launch's executors on this host
    local_size: int = 0

    @classmethod
    def from_torchrun(cls) -> "Launch":
        """Reads the variables that torchrun sets, if it started this process."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls()
        master_address = os.environ.get("MASTER_ADDR", "")
        master_port = os.environ.get("MASTER_PORT", "")
        run_id = os.environ.get("TORCHELASTIC_RUN_ID", "")
        return cls(
            name=f"{master_address}:{master_port}:{run_id}",
            rank=int(os.environ["RANK"]),
            size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 0)),
        )
