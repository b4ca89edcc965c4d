import importlib.util
import os
from contextlib import ExitStack, closing

import pytest
import torch

from lorakeet.kernels.reference import ReferenceKernels

# `make gpu-check` runs the Triton tests from a source tree, on machines that may lack cffi.
HAS_CFFI = importlib.util.find_spec("cffi") is not None
if HAS_CFFI:
    from lorakeet.kernels.cpu import calls
    from lorakeet.kernels.cpu.backend import NativeKernels
    from tests.kernels.emulation.builds import ARM_BUILDS, CompileError, EmulatedBuilds

GPU = torch.cuda.is_available()
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
NATIVE_BUILDS = calls.BUILDS if HAS_CFFI else ()
BACK_ENDS = ["reference", *NATIVE_BUILDS, "triton"]


@pytest.fixture(scope="session")
def emulated_builds(tmp_path_factory):
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent
    folder = run_folder / "emulated_builds"
    folder.mkdir(exist_ok=True)
    return EmulatedBuilds(folder)


@pytest.fixture(scope="session")
def emulated_library(emulated_builds):
    """Returns the function that opens a build which this processor cannot run."""
    libraries = {}

    def open_library(build):
        if build not in libraries:
            try:
                libraries[build] = open_anew(build)
            except CompileError as error:
                libraries[build] = error  # Otherwise each of its tests would compile it again.
        if isinstance(libraries[build], CompileError):
            pytest.fail(str(libraries[build]), pytrace=False)
        return libraries[build]

    def open_anew(build):
        if build in ARM_BUILDS:
            return bridges.enter_context(closing(emulated_builds.open_arm(build, processor="neoverse-n1")))
        return emulated_builds.open_x86(build)

    with ExitStack() as bridges:
        yield open_library


@pytest.fixture
def native_kernels(request, monkeypatch):
    """Returns the function that opens a build with a dtype, emulated if need be."""

    def open_kernels(build, dtype):
        if build not in calls.runnable_builds():
            library = request.getfixturevalue("emulated_library")(build)
            open_build = calls.open_build
            monkeypatch.setattr(calls, "open_build", lambda name: library if name == build else open_build(name))
        return NativeKernels(dtype, threads=3, build=build)

    return open_kernels


@pytest.fixture(params=[f"{back_end}-{dtype}" for back_end in BACK_ENDS for dtype in DTYPES])
def kernels(request, native_kernels):
    back_end, dtype = request.param.split("-")
    if back_end == "reference":
        return ReferenceKernels(torch.device("cpu"), DTYPES[dtype])
    if back_end == "triton":
        if dtype == "bfloat16" and not GPU:
            pytest.skip("Triton's interpreter cannot multiply bfloat16")
        from lorakeet.kernels.gpu.backend import TritonKernels

        return TritonKernels(torch.device("cuda" if GPU else "cpu"), DTYPES[dtype])
    return native_kernels(back_end, DTYPES[dtype])
