"""Compiles the builds that this processor cannot run, from the real sources and with setup.py's flags.

An x86 build is compiled for AVX2, with intrinsics.h. An Arm build is cross-compiled, and runs under qemu.
"""

import fcntl
import hashlib
import os
import re
import runpy
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from lorakeet.kernels.cpu import calls
from tests.kernels.emulation.bridge import BridgedLibrary
from tests.support.tools import need, report_missing

HERE = Path(__file__).parent
NATIVE = calls.HEADER.parent
SETUP = runpy.run_path(str(HERE.parents[2] / "setup.py"))
X86_BUILDS = SETUP["X86_BUILDS"]
ARM_BUILDS = SETUP["ARM_BUILDS"]

ARM_COMPILER = "aarch64-linux-gnu-g++"
ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
QEMU = "qemu-aarch64"

# Of all the levels, -Og compiles these sources the fastest.
QUICK_FLAGS = [*SETUP["COMMON_FLAGS"], "-Og", "-fPIC", "-Wno-psabi"]

# A statement without an instruction only steers the compiler.
REGISTER_HINT = re.compile(r'asm(?: volatile)?\(""[^;]*;')
# As in: asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
INSTRUCTION = re.compile(r'asm(?: volatile)?\("(?:%\{vex%\} )?(v\w+) ([%\d, ]+)"\s*:([^;]*)\);')
OPERAND = re.compile(r'"[^"]+"\((.+?)\)\s*(?=[,:]\s*"|$)')


class CompileError(Exception):
    """It holds the compiler's messages."""


class EmulatedBuilds:
    """Compiles each file once, in a folder that the test processes share."""

    def __init__(self, folder):
        self._folder = folder

    def open_x86(self, build):
        if "avx2" not in calls.runnable_builds():
            pytest.skip(f"{build} is emulated with AVX2, which this processor lacks")
        need("c++")
        if not _has_header("simde/check.h"):
            report_missing(["SIMDe"])

        compiler = ["c++", *QUICK_FLAGS, *SETUP["AVX2_FLAGS"]]
        sources = self._adapted_sources()
        intrinsics = sources / "intrinsics.h"
        self._make(sources / "intrinsics.h.gch", [*compiler, "-xc++-header", intrinsics])  # It takes seconds to parse.
        # The macros come second, because only the kernels may believe in the build's instructions.
        prelude = ["-include", intrinsics]
        macros = ["-include", self._macros_of(build)]
        return calls.open_library(str(self._library(build, sources, compiler, prelude, macros)))

    def open_arm(self, build, processor):
        """The caller closes the library. `processor` is one of qemu's."""
        need(ARM_COMPILER, QEMU)
        compiler = [ARM_COMPILER, *QUICK_FLAGS, *ARM_BUILDS.get(build, [])]
        library = self._library(f"arm_{build}", NATIVE, compiler)
        server = self._folder / "call_server"
        self._make(server, [ARM_COMPILER, *QUICK_FLAGS, HERE / "call_server.cpp", "-ldl"])
        return BridgedLibrary([QEMU, "-L", ARM_LIBRARIES, "-cpu", processor, server, library])

    def _library(self, name, sources, compiler, prelude=(), macros=()):
        library = self._folder / f"{name}.so"
        with _locked(library.with_suffix(".objects")):
            if not library.exists():
                objects = [self._object(source, compiler, prelude, macros) for source in sorted(sources.rglob("*.cpp"))]
                self._make(library, [*compiler, "-shared", "-Wl,--no-undefined", *objects])
        return library

    def _object(self, source, compiler, prelude, macros):
        """Builds share an object file if their macros leave its source the same."""
        text = _run([*compiler, *macros, "-E", "-P", source])
        digest = hashlib.sha256(repr(compiler).encode() + text).hexdigest()
        object_file = self._folder / f"{source.stem}-{digest[:16]}.o"
        self._make(object_file, [*compiler, *prelude, *macros, "-c", source])
        return object_file

    def _make(self, target, command):
        with _locked(target):
            if not target.exists():
                _run([*command, "-o", target])

    def _macros_of(self, build):
        """Returns a header with what the build's flags would define: __AVX512F__ for -mavx512f, and so on."""
        extensions = [flag.removeprefix("-m") for flag in X86_BUILDS[build] if flag.startswith("-mavx")]
        header = self._folder / f"{build}-{os.getpid()}.h"
        header.write_text("".join(f"#define __{extension.upper()}__ 1\n" for extension in extensions))
        return header

    def _adapted_sources(self):
        copy = self._folder / "sources"
        with _locked(copy):
            if not copy.exists():
                shutil.copytree(NATIVE, copy)
                for header in copy.rglob("*.h"):
                    header.write_text(_adapted(header.read_text()))
                shutil.copy(HERE / "intrinsics.h", copy)
        return copy


def _adapted(text):
    """Returns a header without what only a real processor can do."""
    text = text.replace("#include <immintrin.h>", "")  # intrinsics.h takes its place.
    text = REGISTER_HINT.sub("", text)
    return INSTRUCTION.sub(_emulated_call, text)


def _emulated_call(statement):
    """Turns one instruction into a call of its namesake in intrinsics.h. GCC lists the operands backwards."""
    instruction, places, constraints = statement.groups()
    operands = OPERAND.findall(constraints)
    arguments = [operands[int(place)] for place in reversed(re.findall(r"\d+", places))]
    return f"emulated::{instruction}({', '.join(arguments)});"


def _has_header(name):
    return subprocess.run(["c++", "-E", "-xc++", "-include", name, os.devnull], capture_output=True).returncode == 0


def _run(command):
    done = subprocess.run(command, capture_output=True)
    if done.returncode != 0:
        raise CompileError(done.stderr.decode())
    return done.stdout


@contextmanager
def _locked(path):
    with Path(f"{path}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
