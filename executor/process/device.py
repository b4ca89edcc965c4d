"""Chooses the device and its kernels."""

import logging
import os
import subprocess
from pathlib import Path

import torch

from lorakeet.common.errors import StartupError, first_line
from lorakeet.executor.process.cores import Threads, plan_threads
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


def open_kernels(
    choice: str,
    device_name: str,
    dtype: torch.dtype,
    neighbours: int = 1,
    place: int | None = None,
    tuning_file: Path | None = None,
) -> Kernels:
    """Opens the back end that --kernels names.

    `neighbours` executors, this one included, divide the host's cores. One that knows its `place` among them may keep
    to its own cores.
    """
    device = torch_device(device_name)
    threads = plan_threads(neighbours, place)
    torch.set_num_threads(threads.count)

    if choice == "triton" or (choice == "auto" and device.type == "cuda"):
        return _open_triton(device, dtype, tuning_file)
    if tuning_file:
        log.warning("--tuning %s is not read, since only the Triton kernels have tile sizes.", tuning_file)
    if choice == "reference":
        return ReferenceKernels(device, dtype)
    return _open_native(device, dtype, threads, may_fall_back=choice != "native")


def _open_native(device: torch.device, dtype: torch.dtype, threads: Threads, may_fall_back: bool) -> Kernels:
    if device.type != "cpu":
        raise StartupError("--kernels native runs on the CPU only; add --device cpu")
    try:
        kernels = NativeKernels(dtype, threads.count, processors=threads.processors)
    except OSError as error:
        problem = (
            f"The native CPU kernels are missing: {error}. Install Lorakeet again on this machine, with a C++20 "
            "compiler on the PATH and with LORAKEET_SKIP_KERNELS unset; `pip install -v` shows the build."
        )
        if not may_fall_back:
            raise StartupError(problem) from error
        log.warning("%s FALLING BACK TO THE REFERENCE KERNELS, WHICH ARE MANY TIMES SLOWER.", problem)
        return ReferenceKernels(device, dtype)
    if threads.processors:
        # This thread works too, and it loads the weights, which Linux puts on the node that first writes them.
        os.sched_setaffinity(0, threads.processors)
        log.info("The kernels' threads keep to processors %s.", ", ".join(map(str, threads.processors)))
    return kernels


def _open_triton(device: torch.device, dtype: torch.dtype, tuning_file: Path | None) -> Kernels:
    if device.type == "cpu":
        if dtype == torch.bfloat16:
            raise StartupError("Triton's interpreter cannot multiply bfloat16; use --dtype float32 or float16")
        log.warning("Without a GPU the Triton kernels run in an interpreter, which is only fit for tests.")
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        _start_triton_driver()
    from lorakeet.executor.process.tuning_file import card_name, load_tuning
    from lorakeet.kernels.gpu.backend import TritonKernels

    return TritonKernels(device, dtype, load_tuning(tuning_file, card_name(device)))


def _start_triton_driver() -> None:
    """Triton compiles its driver at first use. No restart would mend a failure, so that must stop the start."""
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise StartupError(
            "Triton cannot build its driver, which needs a C compiler and Python's headers on this host "
            f"(on Debian, gcc and python3-dev): {first_line(error)}"
        ) from error
