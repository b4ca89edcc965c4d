"""Chooses the device and its kernels."""

import logging
import os
from pathlib import Path

import torch

from lorakeet.errors import StartupError
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def pin_device(choice: str) -> str:
    """Hides every GPU but the chosen one, before CUDA starts. Returns "cpu" or "cuda:N"."""
    index = int(choice.partition(":")[2] or 0)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    mine = [str(index)] if listed is None else listed.split(",")[index : index + 1]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if choice == "cpu" else "".join(mine)
    if choice != "cpu" and torch.cuda.is_available():
        return f"cuda:{index}"
    if choice.startswith("cuda"):
        raise StartupError(f"--device {choice}: torch finds no such GPU; use --device cpu")
    return "cpu"


def open_kernels(choice: str, device_name: str, dtype: torch.dtype) -> Kernels:
    device = torch.device(device_name.partition(":")[0])
    if choice == "reference":
        return ReferenceKernels(device, dtype)
    if choice == "triton" or (choice == "auto" and device.type == "cuda"):
        return _open_triton(device, dtype)
    if device.type != "cpu":
        raise StartupError("--kernels native runs on the CPU only; add --device cpu")
    try:
        return NativeKernels(dtype, _usable_cores())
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


def _usable_cores() -> int:
    """Physical cores, within OMP_NUM_THREADS, the process's affinity and a container's quota."""
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))
