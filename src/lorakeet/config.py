"""The settings of the two processes. A size of None is fitted to the machine."""

from dataclasses import dataclass, field
from pathlib import Path

PROTOCOL_VERSION = 1
DTYPES = ("float32", "float16", "bfloat16")
LOAD_FORMATS = ("safetensors", "bin", "mistral", "gguf")
KERNELS = ("native", "triton", "reference")


@dataclass(frozen=True)
class SchedulerConfig:
    model: str
    state_dir: Path
    listen: str = "127.0.0.1:50051"
    adapters: dict[str, str] = field(default_factory=dict)
    adapter_dirs: tuple[Path, ...] = ()
    load_format: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    kv_dtype: str = "auto"
    max_context: int | None = None
    max_batch_tokens: int | None = None
    kv_memory: int | None = None
    adapter_memory: int | None = None
    image_memory: int | None = None
    adapter_host_memory: int | None = None
    adapter_disk: int | None = None
    max_upload: int = 4 << 30
    allow_hub_adapters: bool = False
    plans_in_flight: int = 2


@dataclass(frozen=True)
class ExecutorConfig:
    """Where this has no value, the scheduler's setting holds."""

    scheduler: str
    model: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    kernels: str = "auto"
    kv_memory: int | None = None
    adapter_memory: int | None = None
