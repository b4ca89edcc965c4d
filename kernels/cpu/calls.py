"""The native library and its argument structures, which mirror native/calls.h."""

import ctypes
import importlib.util
from ctypes import Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from lorakeet.kernels import step
from lorakeet.kernels.interface import FP8_CACHE, MAX_SLICES
from lorakeet.kernels.quantized import Code

BUILDS = ("portable", "avx2", "avx512")
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
CACHE_DTYPES = DTYPES | {FP8_CACHE: int(Code.FP8)}


def open_build(name: str) -> ctypes.CDLL:
    """Calls through ctypes release the GIL."""
    spec = importlib.util.find_spec(f"lorakeet.kernels.cpu._{name}")
    if spec is None:
        raise OSError(f"the {name} build was not compiled when Lorakeet was installed")
    return ctypes.CDLL(spec.origin)


def usable_builds() -> list[str]:
    """The builds that this processor can run and that were compiled, slowest first."""
    level = open_build("portable").vector_level()
    return [name for name in BUILDS[: level + 1] if importlib.util.find_spec(f"lorakeet.kernels.cpu._{name}")]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class Matrix(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("width", c_int64))

    @classmethod
    def of(cls, tensor: Tensor | None) -> "Matrix":
        if tensor is None or not tensor.shape[1]:
            return cls()
        if tensor.dtype != torch.float32 or tensor.stride(1) != 1:
            raise TypeError("native kernels take float32 activations with contiguous rows")
        return cls(tensor.data_ptr(), tensor.stride(0), tensor.shape[1])


class Segments(Structure):
    _fields_ = (
        ("token_count", c_void_p),
        ("slots", c_void_p),
        ("tiles", c_void_p),
        ("max_tiles", c_int64),
        ("storage", c_void_p),
        ("dtype", c_int64),
        ("page_shift", c_int64),
        ("page_table", c_void_p),
        ("pages", c_int64),
        ("directory", c_void_p),
        ("parts", c_int64),
    )

    @classmethod
    def of(cls, segments: step.Segments) -> "Segments":
        pool = segments.pool
        return cls(
            segments.token_count.data_ptr(),
            segments.slots.data_ptr(),
            segments.tiles.data_ptr(),
            len(segments.tiles),
            pool.storage.data_ptr(),
            DTYPES[pool.storage.dtype],
            pool.page_lines.bit_length() - 1,
            pool.page_table.data_ptr(),
            pool.page_table.shape[1],
            pool.directory.data_ptr(),
            pool.directory.shape[1],
        )


class Scaling(Structure):
    _fields_ = (
        ("columns", c_int64),
        ("group", c_int64),
        ("scales", c_void_p),
        ("zeros", c_void_p),
        ("order", c_void_p),
    )


class LinearCall(Structure):
    _fields_ = (
        ("x", Matrix),
        ("y", Matrix),
        ("weight", c_void_p),
        ("dtype", c_int64),
        ("bias", c_void_p),
        ("scaling", Scaling),
        ("first_part", c_int64),
        ("widths", c_int64 * MAX_SLICES),
        ("segments", Segments),
    )


class NormCall(Structure):
    _fields_ = (
        ("residual", Matrix),
        ("update", Matrix),
        ("y", Matrix),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("eps", c_double),
        ("width", c_int64),
        ("part", c_int64),
        ("segments", Segments),
    )


class ActivationCall(Structure):
    _fields_ = (("x", Matrix), ("y", Matrix), ("activation", c_int64), ("token_count", c_void_p))


class ConvCall(Structure):
    _fields_ = (
        ("bcx", Matrix),
        ("y", Matrix),
        *((name, c_void_p) for name in ("state", "weight", "bias")),
        *((name, c_int64) for name in ("kept", "taps", "part")),
        *((name, c_void_p) for name in ("rows", "positions", "page_table")),
        ("row_pages", c_int64),
        ("segments", Segments),
    )


class AttentionCall(Structure):
    _fields_ = (
        ("qkv", Matrix),
        ("y", Matrix),
        ("cache", c_void_p),
        ("dtype", c_int64),
        ("rope", Matrix),
        ("kv_scales", c_void_p),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_dim", "behind", "ahead")),
        ("scale", c_double),
        ("softcap", c_double),
        ("blocks", c_void_p),
        ("max_blocks", c_int64),
        ("page_table", c_void_p),
        ("row_pages", c_int64),
    )


class SampleCall(Structure):
    _fields_ = (
        ("logits", Matrix),
        ("count", c_int64),
        ("floats", c_void_p),
        ("integers", c_void_p),
        ("tokens", c_void_p),
    )
