"""Builds the native CPU kernels, once for each instruction set. The rest of the packaging is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("src/lorakeet/kernels/cpu/native")

COMMON_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-pthread",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-Wno-maybe-uninitialized"]

# The names are those of `Build` in calls.h.
FLAGS_BY_BUILD = {"portable": []}
if platform.machine() == "x86_64":
    FLAGS_BY_BUILD["avx2"] = AVX2_FLAGS
    FLAGS_BY_BUILD["avx512"] = AVX512_FLAGS


class BuildSideBySide(build_ext):
    """Compiles all the builds at the same time."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = len(FLAGS_BY_BUILD)

    def build_extension(self, extension: Extension) -> None:
        # The builds share their sources, so each needs a folder of its own for the object files.
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(command, extension)


def native_files(pattern: str) -> list[str]:
    return sorted(str(path) for path in NATIVE.rglob(pattern))


def native_library(build: str) -> Extension:
    return Extension(
        f"lorakeet.kernels.cpu._{build}",
        sources=native_files("*.cpp"),
        depends=native_files("*.h"),
        extra_compile_args=COMMON_FLAGS + FLAGS_BY_BUILD[build],
        extra_link_args=["-pthread"],
        language="c++",
        # Without a compiler the install still succeeds, and the executor warns that it is slow.
        optional=True,
    )


setup(
    cmdclass={"build_ext": BuildSideBySide},
    ext_modules=[native_library(build) for build in FLAGS_BY_BUILD],
)
