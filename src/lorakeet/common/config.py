"""The settings of the server's processes, named as their flags are. A size of None is fitted to the machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

BASE_NAME = "base"  # On every server it means the base model, unless an adapter has that name.
PROCESSED_LOGPROBS = "processed_logprobs"
LOGPROBS_MODES = ("raw_logprobs", PROCESSED_LOGPROBS)  # These are vLLM's names.
MAX_RANK = 512  # of an adapter
MAX_SLOTS = 1024  # adapters in one executor's pool
KEEP_VERSIONS = 5  # of each adapter
PROTOCOL_VERSION = 5  # of executor.proto. A scheduler refuses an executor that has another.
DTYPES = ("float32", "float16", "bfloat16")
LOAD_FORMATS = ("safetensors", "bin", "mistral", "gguf")
NF4_ROUNDINGS = ("nf4", "nf4-double")
ROUNDINGS = ("int8", *NF4_ROUNDINGS)  # the choices of --quantize
KERNELS = ("native", "triton", "reference")
TOOL_CALL_FORMATS = ("hermes", "qwen3.5", "llama3", "mistral", "mistral-array", "granite", "gemma4", "lfm2", "harmony")
REASONING_FORMATS = ("think", "mistral", "gemma4", "harmony")


@dataclass(frozen=True)
class Limits:
    """The most that clients may ask of a server."""

    max_queue: int = 4096
    max_tenant_queue: int = 2048
    max_message: int = 64 << 20  # bytes
    max_prompt: int = 4 << 20  # characters or token ids
    max_stops: int = 256
    max_stop_length: int = 1024
    max_images: int = 32
    max_upload: int = 4 << 30  # bytes


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig(Limits):
    """The scheduler's settings. `lorakeet serve --help` describes them."""

    model: str
    state_dir: Path
    listen: str = "127.0.0.1:50051"
    served_model_names: tuple[str, ...] = ()  # of the base model

    # The adapters on offer.
    adapters: dict[str, str] = field(default_factory=dict)
    adapter_dirs: tuple[Path, ...] = ()
    allow_hub_adapters: bool = False

    # The registry that a fleet shares, in place of the state folder's own.
    registry: str | None = field(default=None, repr=False)  # It may have a password.
    adapter_store: str | None = None
    keep_unused_files: float = 3600  # seconds
    allow_other_base: bool = False

    # How the base model writes calls and thinking. "auto" goes by its chat template, and "none" looks for nothing.
    tool_call_format: str = "auto"
    reasoning_format: str = "auto"

    # How the model is run.
    revision: str | None = None
    load_format: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    kv_dtype: str = "auto"
    logprobs_mode: str = LOGPROBS_MODES[0]
    speculate: str | None = None
    max_context: int | None = None
    max_batch_tokens: int | None = None
    plans_in_flight: int = 2

    # Sizes, in bytes.
    kv_memory: int | None = None
    adapter_memory: int | None = None
    image_memory: int | None = None
    adapter_host_memory: int | None = None
    adapter_disk: int | None = None  # None sets no limit.
    keep_versions: int = KEEP_VERSIONS

    # The executors, and how they reach the scheduler.
    replicas: int = 1
    tensor_parallel: int = 1
    expert_parallel: int = 1  # groups, into which the tensor-parallel ranks divide
    pipeline_parallel: int = 1
    pipeline_layers: tuple[int, ...] = ()
    executor_listen: tuple[str, ...] = ()
    executor_secret_file: Path | None = None
    executor_tls_cert: Path | None = None
    executor_tls_key: Path | None = None

    # Times, in seconds.
    executor_timeout: float = 10
    step_timeout: float = 300
    executor_wait: float = 60
    stall_timeout: float = 300
    grace_period: float = 30

    # Who may call, and who may watch.
    api_keys: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_unauthenticated: bool = False
    allow_control_tokens: bool = False
    metrics_listen: str | None = None
    metrics_adapter_names: bool = False

    # The gateway, if this server runs one.
    http: str | None = None
    allowed_origins: Sequence[str] = ()


@dataclass(frozen=True)
class ExecutorConfig:
    """One executor's settings. Where it leaves the model, dtype or a size open, the scheduler's setting holds."""

    scheduler: str  # the address to dial
    executor_secret_file: Path | None = None
    ca_cert: Path | None = None
    model: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    kernels: str = "auto"
    tuning: str | None = None  # a path
    kv_memory: int | None = None
    adapter_memory: int | None = None
    grace_period: float = 30


class TlsFiles(NamedTuple):
    """The paths of a server's PEM files. With `client_ca`, a client needs a certificate that it has signed."""

    cert: str
    key: str
    client_ca: str | None


@dataclass(frozen=True)
class GatewayConfig:
    """What a server tells the gateway that it starts for --http."""

    server_socket: str  # the path to dial
    server_pid: int
    ready_file: str  # The gateway makes it once it can answer.
    listener: int  # the descriptor of the HTTP socket, which the gateway inherits
    tls: TlsFiles | None
    allowed_origins: Sequence[str]
    grace_period: float
