"""Chooses the device and its kernels."""

import contextlib
import logging
import os
from pathlib import Path

import psutil
import torch

from lorakeet.common.errors import StartupError
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def pin_device(choice: str, offset: int) -> str:
    """Hides every GPU but one, `offset` after the chosen, before CUDA starts. Returns "cpu" or "cuda:N"."""
    index, count = int(choice.partition(":")[2] or 0) + offset, 0 if choice == "cpu" else torch.cuda.device_count()
    if not count and not choice.startswith("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return "cpu"
    if index >= count:
        raise StartupError(
            f"an executor needs the GPU cuda:{index}, and torch finds {count}; start fewer, or use --device cpu"
        )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(index) if listed is None else listed.split(",")[index]
    return f"cuda:{index}"


def open_kernels(choice: str, device_name: str, dtype: torch.dtype, neighbours: int = 1) -> Kernels:
    """`neighbours` executors divide the cores, this one included."""
    device, threads = torch.device(device_name.partition(":")[0]), _usable_cores(neighbours)
    torch.set_num_threads(threads)
    if choice == "reference":
        return ReferenceKernels(device, dtype)
    if choice == "triton" or (choice == "auto" and device.type == "cuda"):
        return _open_triton(device, dtype)
    if device.type != "cpu":
        raise StartupError("--kernels native runs on the CPU only; add --device cpu")
    try:
        return NativeKernels(dtype, threads)
    except OSError as error:
        problem = f"The native CPU kernels are missing: {error}. Install a C++20 compiler, then install Lorakeet again."
        if choice == "native":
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


def _usable_cores(neighbours: int) -> int:
    """A share of the physical cores, within the process's affinity and a container's quota, or OMP_NUM_THREADS."""
    cores = min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    # torchrun sets the variable to 1 by itself.
    wished = "" if "TORCHELASTIC_RUN_ID" in os.environ else os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores // neighbours, int(wished) if wished.isdecimal() else cores))
