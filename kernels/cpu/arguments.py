"""Fills the structs of native/calls.h from named Python values. A field's C type decides how its value is converted.

A struct holds only the addresses of its tensors, so the caller keeps the tensors alive.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorakeet.kernels.cpu.blocks import BlockWeight, Factors
from lorakeet.kernels.cpu.calls import constants, ffi
from lorakeet.kernels.cpu.pairs import PairWeight
from lorakeet.kernels.cpu.stacks import NativeStack
from lorakeet.kernels.interface import FP8_CACHE, Activation
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.quantized import Code, Scaling
from lorakeet.kernels.step import Segments

DTYPES: dict[torch.dtype | Code | type[PairWeight], int] = {
    torch.float32: constants.FLOAT32,
    torch.float16: constants.FLOAT16,
    torch.bfloat16: constants.BFLOAT16,
    PairWeight: constants.PAIRS,
    FP8_CACHE: constants.FP8,
    Code.FP8: constants.FP8,
    Code.INT8: constants.INT8,
    Code.INT6: constants.INT6,
    Code.INT5: constants.INT5,
    Code.INT4: constants.INT4,
    Code.TABLE4: constants.TABLE4,
}
ACTIVATIONS: dict[Activation, int] = {activation: getattr(constants, activation.name) for activation in Activation}

# The dtype of a tensor that a pointer to each C type may point into.
TENSOR_DTYPES = {"float": torch.float32, "int8_t": torch.int8, "int32_t": torch.int32, "uint32_t": torch.int32}

# Adding an address to it makes a `void *`, which fits any pointer field and costs less than ffi.cast.
NULL = ffi.NULL

Converter = Callable[[Any], object]


class Struct:
    """One struct of the header."""

    def __init__(self, ctype: Any) -> None:
        self._name = ctype.cname
        self._pointer_type = ffi.typeof(f"{ctype.cname} *")
        self._field_names = [name for name, _ in ctype.fields]
        self._converters: list[tuple[str, Converter]] = []
        for name, field in ctype.fields:
            if field.type.kind == "pointer":
                self._converters.append((name, _pointer_converter(field.type, f"{self._name}.{name}")))
            elif field.type.kind in ("struct", "enum"):
                self._converters.append((name, CONVERTERS[field.type.cname]))

    def convert(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Replaces the values of `fields` by ones that cffi takes, and returns it."""
        if len(fields) != len(self._field_names):  # cffi itself refuses an unknown name, but zeroes a missing one.
            raise TypeError(f"{self._name} has the fields {self._field_names}, not {list(fields)}")
        for name, converter in self._converters:
            fields[name] = converter(fields[name])
        return fields

    def new(self, fields: dict[str, Any]) -> Any:
        """Returns a pointer that owns a new struct. It overwrites `fields`."""
        return ffi.new(self._pointer_type, self.convert(fields))


def struct_taken_by(kernel: Any) -> Struct:
    (pointer_type,) = ffi.typeof(kernel).args
    return Struct(pointer_type.item)


def _pointer_converter(pointer_type: Any, field_name: str) -> Converter:
    """Returns the function that checks a tensor's dtype and takes its address, or gives a null pointer for None."""
    dtype = _tensor_dtype(pointer_type.item)

    def address_of(tensor: Tensor | None) -> object:
        if tensor is None:
            return NULL
        if dtype is not None and tensor.dtype is not dtype:
            raise TypeError(f"{field_name} takes a tensor of {dtype}, not of {tensor.dtype}")
        return NULL + tensor.data_ptr()

    return address_of


def _tensor_dtype(ctype: Any) -> torch.dtype | None:
    """Returns the dtype of a tensor that holds an array of `ctype`, or None if any will do."""
    if ctype.kind == "void":
        return None
    if ctype.kind == "struct":  # The tensor has one column for each field.
        _, first_field = ctype.fields[0]
        return _tensor_dtype(first_field.type)
    return TENSOR_DTYPES[ctype.cname]


_ZEROS = ()  # cffi zeroes the fields that a tuple leaves out.


def _matrix(tensor: Tensor | None) -> object:
    if tensor is None:
        return _ZEROS
    _, width = tensor.shape
    row_stride, column_stride = tensor.stride()
    if tensor.dtype is not torch.float32 or (column_stride != 1 and width > 1):
        raise TypeError("native kernels take float32 activations with contiguous rows")
    return NULL + tensor.data_ptr(), row_stride, width


def _scaling(scaling: Scaling | None) -> object:
    if scaling is None:
        return _ZEROS
    fields = {
        "columns": scaling.columns,
        "group": scaling.group,
        "scales": scaling.scales,
        "offsets": scaling.offsets,
        "order": scaling.order,
        "table": scaling.table,
    }
    return _SCALING.convert(fields)


def _factors(factors: Factors | None) -> object:
    if factors is None:
        return _ZEROS
    dtype = factors.data.dtype if factors.units is None else Code.INT8
    return _FACTORS.convert({"data": factors.data, "dtype": dtype, "units": factors.units})


def _block_matrix(weight: BlockWeight | None) -> object:
    if weight is None:
        return _ZEROS
    fields = {
        "values": weight.data,
        "code": weight.code,
        "stream_planes": weight.data.shape[1],
        "blocks": weight.blocks,
        "group": weight.group,
        "groups": weight.scales.data.shape[1],
        "scales": weight.scales,
        "minimums": weight.minimums,
        "order": weight.order,
        "table": weight.table,
    }
    return _BLOCK_MATRIX.convert(fields)


def _stack(stack: NativeStack) -> object:
    return stack.products, stack.count


def _segments(segments: Segments | None) -> object:
    if segments is None:
        return _ZEROS
    fields = {
        "token_count": segments.token_count,
        "slots": segments.slots,
        "tiles": segments.tiles,
        "max_tiles": segments.tiles.shape[0],
        "pool": segments.pool,
    }
    return _SEGMENTS.convert(fields)


_converted_pools: WeakKeyDictionary[PagedPool, Any] = WeakKeyDictionary()


def _pool(pool: PagedPool) -> object:
    """A pool's tensors never move, so each pool is converted only once."""
    converted = _converted_pools.get(pool)
    if converted is None:
        fields = {
            "storage": pool.storage,
            "dtype": pool.storage.dtype,
            "page_shift": pool.page_shift,
            "page_table": pool.page_table,
            "slot_pages": pool.slot_pages,
            "directory": pool.directory,
            "modules": pool.modules,
        }
        converted = _POOL.new(fields)[0]
        _converted_pools[pool] = converted
    return converted


# The converter for each struct or enum that is a field of another struct.
CONVERTERS: dict[str, Converter] = {
    "Dtype": DTYPES.__getitem__,
    "Activation": ACTIVATIONS.__getitem__,
    "Matrix": _matrix,
    "Scaling": _scaling,
    "Factors": _factors,
    "BlockMatrix": _block_matrix,
    "Stack": _stack,
    "Segments": _segments,
    "Pool": _pool,
}
_SCALING = Struct(ffi.typeof("Scaling"))
_FACTORS = Struct(ffi.typeof("Factors"))
_BLOCK_MATRIX = Struct(ffi.typeof("BlockMatrix"))
_SEGMENTS = Struct(ffi.typeof("Segments"))
_POOL = Struct(ffi.typeof("Pool"))
