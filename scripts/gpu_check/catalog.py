"""The stages, most valuable first. This imports none of them, so it works whatever packages are missing."""

from collections.abc import Sequence
from dataclasses import dataclass

# The packages that stages import, by their names in pyproject.toml.
KERNELS = ("numpy", "torch", "triton")
EXECUTOR = (*KERNELS, "cffi", "huggingface-hub", "pydantic", "safetensors", "tqdm")
PYTEST = ("hypothesis", "peft", "pytest", "pytest-timeout", "pytest-xdist", "tokenizers", "transformers")
SERVER = (*EXECUTOR, "gguf", "grpcio", "jinja2", "llguidance", "peft", "pillow", "prometheus-client", "protobuf")
SERVER += ("rich", "tokenizers", "transformers", "uvloop")


@dataclass(frozen=True)
class Stage:
    name: str
    function: str  # as module:name
    needs: tuple[str, ...]
    summary: str
    limit: float = 290  # seconds


STAGES = (
    Stage(
        "machine",
        "scripts.gpu_check.stages.machine:run",
        KERNELS,
        "The card, its copy bandwidth and its rate of arithmetic",
        limit=90,
    ),
    Stage(
        "parity",
        "scripts.gpu_check.stages.tests:run_parity",
        (*KERNELS, *PYTEST),
        "Every Triton kernel in bfloat16 against float64",
    ),
    Stage(
        "decode",
        "scripts.gpu_check.stages.decode:run",
        EXECUTOR,
        "The decode step against its targets, its time by kernel, and graphs against eager steps",
    ),
    Stage(
        "steps",
        "scripts.gpu_check.stages.steps:run",
        EXECUTOR,
        "A mixed step, a long prompt, a long row, top-p, penalties, a cold adapter, and host time",
    ),
    Stage(
        "server",
        "scripts.gpu_check.stages.server:run",
        SERVER,
        "Time to ready, late compiles and peak memory, then answers and rate against PEFT",
    ),
    Stage(
        "tune",
        "scripts.gpu_check.stages.tune:run",
        KERNELS,
        "Checks and times each kernel's tile sizes, and saves the best for the server",
    ),
    Stage(
        "quantized",
        "scripts.gpu_check.stages.quantized:run",
        KERNELS,
        "The FP8 and INT4 products against bfloat16 and against torch's own",
    ),
    Stage(
        "experts",
        "scripts.gpu_check.stages.experts:run",
        EXECUTOR,
        "A mixture's decode step with adapters on its experts and without, and graphs against eager steps",
    ),
    Stage(
        "models",
        "scripts.gpu_check.stages.tests:run_models",
        (*SERVER, *PYTEST),
        "Small models of the awkward families, and every adapter form, against PEFT",
    ),
    Stage(
        "sanitizer",
        "scripts.gpu_check.stages.tests:run_sanitizer",
        (*KERNELS, *PYTEST),
        "The parity tests under compute-sanitizer, for stray accesses and races",
    ),
)
GROUPS = {"tests": ("parity", "models"), "benchmark": ("machine", "decode", "steps", "server")}


def choose(names: Sequence[str]) -> list[Stage]:
    """Returns the stages that some names of stages or groups stand for, in the order given."""
    by_name = {stage.name: stage for stage in STAGES}
    chosen = []
    for name in names:
        if name not in by_name and name not in GROUPS:
            raise ValueError(f"{name!r} is not one of {', '.join([*by_name, *GROUPS])}")
        chosen += [by_name[member] for member in GROUPS.get(name, [name])]
    return list(dict.fromkeys(chosen))
