"""Chooses the device and its kernels."""

import logging
import os

import psutil
import torch

from lorakeet.common import control_groups
from lorakeet.common.errors import StartupError
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def pin_device(choice: str, offset: int) -> str:
    """Chooses a device and hides every other GPU, which works only before CUDA starts. Returns "cpu" or "cuda:N".

    `choice` is the value of --device. Executors that start together count on from its GPU, each by its own `offset`.
    """
    gpu_count = 0 if choice == "cpu" else torch.cuda.device_count()
    if gpu_count == 0 and not choice.startswith("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return "cpu"

    _, _, first_gpu = choice.partition(":")
    index = int(first_gpu or 0) + offset
    if index >= gpu_count:
        raise StartupError(
            f"an executor needs the GPU cuda:{index}, and torch finds {gpu_count}; start fewer, or use --device cpu"
        )

    already_visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if already_visible is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(index)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = already_visible.split(",")[index]
    return f"cuda:{index}"


def torch_device(device_name: str) -> torch.device:
    """Returns torch's device for a name from `pin_device`. It has no index, because torch now sees only one GPU."""
    kind, _, _ = device_name.partition(":")
    return torch.device(kind)


def open_kernels(choice: str, device_name: str, dtype: torch.dtype, neighbours: int = 1) -> Kernels:
    """Opens the back end that --kernels names. `neighbours` executors, this one included, divide the host's cores."""
    device = torch_device(device_name)
    threads = _thread_count(neighbours)
    torch.set_num_threads(threads)

    if choice == "reference":
        return ReferenceKernels(device, dtype)
    if choice == "triton":
        return _open_triton(device, dtype)
    if choice == "auto" and device.type == "cuda":
        return _open_triton(device, dtype)
    return _open_native(device, dtype, threads, may_fall_back=choice != "native")


def _open_native(device: torch.device, dtype: torch.dtype, threads: int, may_fall_back: bool) -> Kernels:
    if device.type != "cpu":
        raise StartupError("--kernels native runs on the CPU only; add --device cpu")
    try:
        return NativeKernels(dtype, threads)
    except OSError as error:
        problem = (
            f"The native CPU kernels are missing: {error}. Install Lorakeet again on this machine, with a C++20 "
            "compiler on the PATH and with LORAKEET_SKIP_KERNELS unset; `pip install -v` shows the build."
        )
        if not may_fall_back:
            raise StartupError(problem) from error
        log.warning("%s FALLING BACK TO THE REFERENCE KERNELS, WHICH ARE MANY TIMES SLOWER.", problem)
        return ReferenceKernels(device, dtype)


def _open_triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        if dtype == torch.bfloat16:
            raise StartupError("Triton's interpreter cannot multiply bfloat16; use --dtype float32 or float16")
        log.warning("Without a GPU the Triton kernels run in an interpreter, which is only fit for tests.")
        os.environ["TRITON_INTERPRET"] = "1"
    from lorakeet.kernels.gpu.backend import TritonKernels

    return TritonKernels(device, dtype)


def _thread_count(neighbours: int) -> int:
    """Returns this executor's share of the cores, or OMP_NUM_THREADS if the operator has set that lower."""
    threads = _usable_cores() // neighbours
    limit = os.environ.get("OMP_NUM_THREADS", "")
    set_by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ  # torchrun sets the variable to 1 by itself.
    if limit.isdecimal() and not set_by_torchrun:
        threads = min(threads, int(limit))
    return max(1, threads)


def _usable_cores() -> int:
    """Counts the physical cores, within the process's affinity and its control groups' quota."""
    physical_cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    cores = min(physical_cores, len(os.sched_getaffinity(0)))
    quota = control_groups.cpu_quota()
    if quota is None:
        return cores
    return min(cores, int(quota))
