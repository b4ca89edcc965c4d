"""Opens the native library. cffi reads its functions and structs from native/calls.h."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

from cffi import FFI

HEADER = Path(__file__).parent / "native" / "calls.h"

ffi: Any = FFI()
ffi.cdef(HEADER.read_text(encoding="utf-8"))

# The header's #defines and enum members. cffi offers them as attributes of any library, even the process's own.
constants = ffi.dlopen(None)

# Slowest first. cffi does not keep an enum's members in the header's order.
BUILDS = tuple(name.lower() for _, name in sorted(ffi.typeof("Build").elements.items()))


def open_build(name: str) -> Any:
    """Returns one build of the library. Raises OSError if it was not compiled."""
    path = _find_build(name)
    if path is None:
        raise OSError(f"the {name} build was not compiled when Lorakeet was installed")
    return open_library(path)


@functools.cache
def open_library(path: str) -> Any:
    """Returns a library whose functions release the GIL while they run."""
    # The library must never be unloaded, not even at exit, because its threads never end.
    return ffi.dlopen(path, os.RTLD_NOW | os.RTLD_NODELETE)


def runnable_builds() -> tuple[str, ...]:
    """Returns the builds that this processor can run, slowest first."""
    portable = open_build("portable")
    return tuple(name for number, name in enumerate(BUILDS) if portable.suits_processor(number))


def usable_builds() -> list[str]:
    """Returns the builds that this processor can run and that were compiled, slowest first."""
    return [name for name in runnable_builds() if _find_build(name)]


def _find_build(name: str) -> str | None:
    spec = importlib.util.find_spec(f"lorakeet.kernels.cpu._{name}")
    return None if spec is None else spec.origin
