"""Builds the native CPU kernels, once for each instruction set. The rest of the packaging is in pyproject.toml.

A compiler's error fails the install. The kernels are left out only if LORAKEET_SKIP_KERNELS=1 asks for that, or where
there is nothing to try: without any C++ compiler, or outside Linux. The clients work there all the same.
The avx_vnni build alone is left out if the assembler is too old for it.
"""

import copy
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

NATIVE = Path("src/lorakeet/kernels/cpu/native")
SKIP_VARIABLE = "LORAKEET_SKIP_KERNELS"
USUAL_COMPILERS = ["c++", "g++", "clang++"]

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
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-Wno-maybe-uninitialized"]

# The names are those of `Build` in calls.h.
X86_BUILDS = {
    "avx2": AVX2_FLAGS,
    "avx_vnni": [*AVX2_FLAGS, "-mavxvnni"],
    "avx512": AVX512_FLAGS,
    "avx512_vnni": [*AVX512_FLAGS, "-mavx512vnni"],
    "avx512_bf16": [*AVX512_FLAGS, "-mavx512vnni", "-mavx512bf16"],
}
ARM_BUILDS = {"neon_dotprod": ["-march=armv8.2-a+dotprod"]}
BUILDS_BY_MACHINE = {"x86_64": X86_BUILDS, "aarch64": ARM_BUILDS}
FLAGS_BY_BUILD = {"portable": [], **BUILDS_BY_MACHINE.get(platform.machine(), {})}

# Each compiler takes hundreds of MB, and a container may see many more cores than it has memory for.
MOST_COMPILERS = 12


class BuildSideBySide(build_ext):
    """Compiles the files of all the builds from one queue, with a compiler on each core.

    No object file serves two builds. The linker keeps one copy of an inline function, whatever its instruction set.
    """

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = len(FLAGS_BY_BUILD)  # These threads only queue their files, and link.

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile
        queue = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_COMPILERS))

        def compile_from_queue(sources: list[str], **options: object) -> list[str]:
            jobs = [queue.submit(compile_files, [source], **options) for source in sources]
            try:
                return [object_file for job in jobs for object_file in job.result()]
            finally:
                for job in jobs:
                    job.cancel()  # After an error, the other files would only repeat it.

        self.compiler.compile = compile_from_queue
        with queue:
            super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # The builds share their sources, so each needs a folder of its own for the object files.
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        try:
            build_ext.build_extension(command, extension)
        except CCompilerError as error:
            raise CCompilerError(
                f"{error}\nThe native CPU kernels did not build, and the compiler's messages are above. They need "
                f"C++20, as in GCC 11, and CXX chooses the compiler. To install without them, set {SKIP_VARIABLE}=1."
            ) from error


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
    )


def find_compiler() -> list[str] | None:
    """Returns the command that CXX names if it exists, or without CXX, that of any compiler."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen:
        return chosen if shutil.which(chosen[0]) else None
    pythons_own = shlex.split(sysconfig.get_config_var("CXX") or "")
    for program in pythons_own[:1] + USUAL_COMPILERS:
        if shutil.which(program):
            return [program]
    return None


def assembles_avx_vnni() -> bool:
    """GCC 11 has AVX-VNNI, but it may come with an assembler from before binutils 2.36, which does not."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.s")
        source.write_text("{vex} vpdpbusd %ymm0, %ymm1, %ymm2\n")
        command = [*find_compiler(), "-c", source, "-o", source.with_suffix(".o")]
        return subprocess.run(command, capture_output=True).returncode == 0


def reason_to_skip_kernels() -> str | None:
    choice = os.environ.get(SKIP_VARIABLE, "")
    if choice not in ("", "0", "1"):
        sys.exit(f"{SKIP_VARIABLE} must be 0 or 1, not {choice!r}")
    if choice == "1":
        return f"{SKIP_VARIABLE} is set"
    if sys.platform != "linux":
        return "the server runs only on Linux"
    if find_compiler() is None:
        return "no C++ compiler was found"
    return None


def native_libraries() -> list[Extension]:
    reason = reason_to_skip_kernels()
    if reason is not None:
        print(f"warning: the native CPU kernels are left out, because {reason}", file=sys.stderr)
        return []
    builds = list(FLAGS_BY_BUILD)
    if "avx_vnni" in builds and not assembles_avx_vnni():
        print("warning: the avx_vnni build is left out, because the assembler lacks its instructions", file=sys.stderr)
        builds.remove("avx_vnni")
    return [native_library(build) for build in builds]


if __name__ == "__main__":  # The tests read the flags above.
    setup(cmdclass={"build_ext": BuildSideBySide}, ext_modules=native_libraries())
