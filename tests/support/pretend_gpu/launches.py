"""Triton's launches. Triton itself decides when a launch needs a new variant, and only its compiler is replaced."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tests.support.pretend_gpu import streams
from tests.support.pretend_gpu.memory import Place, place_of, plainly, tensors_in
from tests.support.pretend_gpu.state import MisuseError, Variant, installed

HOPPER = GPUTarget("cuda", 90, 32)
LARGEST_GRID = (2**31 - 1, 65535, 65535)

_interpret = InterpretedFunction.run


class Driver:
    def get_current_target(self):
        return HOPPER

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return streams.current_stream().cuda_stream


@contextmanager
def pretend_launches():
    twins = {}

    def twin_of(value):
        if not isinstance(value, InterpretedFunction):
            return value
        if value not in twins:
            twins[value] = _compiling_twin(value)
        return twins[value]

    def run(kernel, *arguments, grid, warmup, **options):
        with plainly():
            compiled = twin_of(kernel).run(
                *map(twin_of, arguments),
                grid=grid,
                warmup=True,
                **{name: twin_of(value) for name, value in options.items()},
            )
            if not warmup:
                _launch(kernel, grid, arguments, options)
        return compiled

    with mock.patch.object(driver, "_active", Driver()), mock.patch.object(InterpretedFunction, "run", run):
        yield


def _compiling_twin(kernel):
    """Returns the kernel as `triton.jit` makes it for a GPU."""
    twin = JITFunction(kernel.fn, **kernel.kwargs)
    twin.device_caches[0]  # This sets the real compiler, which must come first.
    twin.compile = _compile
    return twin


def _compile(source, target, options):
    names = source.fn.arg_names
    facts = [f"{names[path[0]]}={value}" for path, value in source.constants.items()]
    facts += [f"{names[path[0]]}%16" for path, attributes in source.attrs.items() if attributes]
    facts += [f"{name}:{kind}" for name, kind in source.signature.items() if kind != "constexpr"]
    facts += [f"{name}={options[name]}" for name in ("num_warps", "num_stages")]
    gpu = installed()
    gpu.note("variants", Variant(source.name, " ".join(facts), in_capture=bool(streams.current_stream().capture)))
    return SimpleNamespace(name=source.name)


def _launch(kernel, grid, arguments, options):
    gpu = installed()
    for tensor in tensors_in([arguments, options]):
        if tensor.numel() and place_of(tensor) is Place.HOST:
            raise MisuseError(f"a pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
    if not callable(grid) and any(size > most for size, most in zip(grid, LARGEST_GRID, strict=False)):
        raise MisuseError(f"the grid {grid} of {kernel.__name__} is larger than CUDA allows")
    if not streams.current_capture():
        gpu.launches.append(kernel.__name__)
    streams.enqueue(_run, kernel, grid, arguments, options)


def _run(kernel, grid, arguments, options):
    if not installed().counting:
        _interpret(kernel, *arguments, grid=grid, warmup=False, **options)
