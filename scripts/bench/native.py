"""Compiles the benchmarks' few lines of C++ for this processor."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from scripts.bench.tenants import WORK


def compile_source(name: str, flags: Sequence[str]) -> Path:
    """Compiles NAME.cpp of this folder. It does so every time, since a kept result may be for another processor."""
    source = Path(__file__).with_name(f"{name}.cpp")
    WORK.mkdir(parents=True, exist_ok=True)
    unfinished = WORK / f"{name}.{os.getpid()}.part"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", "-O2", "-march=native", source, *flags, "-o", unfinished], check=True)
    return unfinished.rename(WORK / name).resolve()
