import subprocess

import pytest
import torch

from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.reference import ReferenceKernels

GPU = torch.cuda.is_available()
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
BACK_ENDS = ["reference", *calls.BUILDS, "wide", "triton"]


@pytest.fixture(scope="session")
def wide_library(tmp_path_factory):
    """AVX-512's vector width and tile shapes, compiled for any processor."""
    library = tmp_path_factory.mktemp("wide") / "wide.so"
    sources = calls.HEADER.parent.rglob("*.cpp")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w", "-Wno-psabi"]
    subprocess.run(["c++", *flags, "-DLORAKEET_WIDE", *sources, "-o", library], check=True)
    return calls.open_library(str(library))


@pytest.fixture(params=[f"{back_end}-{dtype}" for back_end in BACK_ENDS for dtype in DTYPES])
def kernels(request, monkeypatch):
    back_end, dtype = request.param.split("-")
    if back_end == "reference":
        return ReferenceKernels(torch.device("cpu"), DTYPES[dtype])
    if back_end == "triton":
        if dtype == "bfloat16" and not GPU:
            pytest.skip("Triton's interpreter cannot multiply bfloat16")
        from lorakeet.kernels.gpu.backend import TritonKernels

        return TritonKernels(torch.device("cuda" if GPU else "cpu"), DTYPES[dtype])
    if back_end == "wide":
        monkeypatch.setattr(calls, "open_build", lambda _: request.getfixturevalue("wide_library"))
    elif back_end not in calls.runnable_builds():
        pytest.skip(f"this processor has no {back_end}")
    return NativeKernels(DTYPES[dtype], threads=3, build=back_end)
