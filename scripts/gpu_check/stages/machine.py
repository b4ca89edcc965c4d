"""The card and its two ceilings, and whether Triton can run a kernel on it at all."""

import os
import shutil
import subprocess

import torch
from torch.nn import functional

from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.interface import Activation
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.step import make_segments
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.report import Report
from scripts.gpu_check.workloads import TOLERANCE, worst_error

CARD_STATE = "name,driver_version,memory.total,memory.used,power.limit,clocks.max.sm"


def run(bench: Bench, report: Report) -> None:
    report.fact("processors", len(os.sched_getaffinity(0)))
    if bench.is_gpu:
        with report.part("the card's properties"):
            _describe_card(report)

    with report.part("copy bandwidth"):
        report.figure("copy bandwidth", bench.copy_bandwidth() / 1e12, "TB/s")
    with report.part("arithmetic"):
        side = bench.sizes.square
        square = bench.random(side, side)
        seconds = bench.seconds(lambda: square @ square)
        report.figure(f"arithmetic in {bench.dtype_name}", 2 * side**3 / seconds / 1e12, "TFLOP/s")

    kernels = TritonKernels(bench.device, bench.dtype)
    x = bench.random(2, bench.sizes.hidden)
    expected = functional.silu(x.float())
    y = kernels.activate(x, Activation.SILU, make_segments(PagedPool.empty(), [0, 0], rank=0))
    error = worst_error(y, expected)
    report.check("Triton runs a kernel", error < TOLERANCE, f"relative error {error:.2g}")


def _describe_card(report: Report) -> None:
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", f"--query-gpu={CARD_STATE}", "--format=csv,noheader"]
        report.fact(CARD_STATE, subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.strip())
    report.fact("torch's view", str(torch.cuda.get_device_properties(0)))
