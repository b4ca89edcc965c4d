"""A back end that compiles each kernel for a GPU that is not there, in place of launching it."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorakeet.kernels.gpu.backend import TritonKernels
from tests.kernels.compiled.reports import Report, measure

WARP_THREADS = 32


class AbsentGPU:
    """Enough of a driver for Triton's own binder to specialise a kernel, just as it does for a launch."""

    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, WARP_THREADS)

    def get_current_device(self):
        return self._architecture  # Triton keeps a binder and a target for each device.

    def get_current_stream(self, device):
        return 0


class Compiler(TritonKernels):
    """Reports each new variant of the kernels whose names match `wanted`."""

    def __init__(self, architecture, model, dtype, wanted=""):
        triton.runtime.driver.set_active(AbsentGPU(architecture))
        super().__init__(torch.device("cpu"), dtype)
        self.use = ""  # what the next launches are for
        self.reports = {}  # by the variant's hash
        self._wanted = re.compile(wanted)
        self._labels = {"architecture": architecture, "model": model, "dtype": str(dtype).removeprefix("torch.")}

    def launch(self, kernel, grid, **arguments):
        if not self._wanted.search(kernel.__name__):
            return
        compiled = kernel.warmup(grid=grid, **arguments)
        if compiled.hash not in self.reports:
            report = Report(**self._labels, kernel=kernel.__name__, use=self.use, **measure(compiled))
            self.reports[compiled.hash] = report
