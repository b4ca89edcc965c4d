"""Builds the native CPU kernels, once for each instruction set. The rest of the packaging is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("src/lorakeet/kernels/cpu/native")
FLAGS = ["-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-pthread"]
FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
BUILDS = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-Wno-maybe-uninitialized"]

setup(
    ext_modules=[
        Extension(
            f"lorakeet.kernels.cpu._{name}",
            sources=sorted(map(str, NATIVE.glob("*.cpp"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            language="c++",
            # Without a compiler the install still succeeds, and the executor warns that it is slow.
            optional=True,
        )
        for name, flags in BUILDS.items()
    ]
)
