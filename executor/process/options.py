"""The operator's choices that shape a runner."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """A size of 0 is fitted to the model and the machine."""

    max_context: int = 0
    max_batch_tokens: int = 0
    kv_memory: int = 0
    adapter_memory: int = 0
    image_memory: int = 0
    quantize: str = ""  # the scheme that --quantize names
    fp8_cache: bool = False
    draft_tokens: int = 0
    draft_model: str = ""
    tuning_file: Path | None = None  # of tile sizes. None stands for the default file, if there is one.
    neighbours: int = 1  # executors on this host, this one included
    place: int | None = None  # this executor's index among them, if it is known
