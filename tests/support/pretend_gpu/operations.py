"""Runs torch's operations as a GPU would: on one device, in a stream's order, and with a wait where it needs one."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.pretend_gpu import streams
from tests.support.pretend_gpu.copies import copy_across, refuse_unfinished
from tests.support.pretend_gpu.memory import (
    Place,
    map_tensors,
    mark,
    on_device,
    poison,
    spoil,
    tensors_in,
    untouched_zeros,
)
from tests.support.pretend_gpu.placement import allocated_on_device, call
from tests.support.pretend_gpu.state import MisuseError, caller, installed

aten = torch.ops.aten

UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# These read only the shape and the type of the tensor that they are given.
LIKE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full, *EMPTY}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
READS_ITS_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
MASKS = (torch.bool, torch.uint8)
INDICES = (torch.int32, torch.int64)


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise the first operation imports the compiler, which takes seconds.

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        with torch._C.DisableTorchFunction():
            if not installed() or _is_view(operation):
                return operation(*arguments, **options)
            if operation is aten.copy_.default and on_device(arguments[0]) != on_device(arguments[1]):
                target, source, *non_blocking = arguments
                copy_across(target, source, any(non_blocking))
                return target

            inputs = tensors_in([arguments, options])
            place = _place_of_work(inputs)
            if place is Place.DEVICE:
                return _run_on_device(operation, arguments, options)
            return _run_on_host(operation, arguments, options, place)


@cache
def _is_view(operation):
    return operation.is_view or operation.overloadpacket in UNDECLARED_VIEWS or torch.Tag.inplace_view in operation.tags


def _place_of_work(inputs):
    if call.asked_place:
        return call.asked_place
    uses_device = any(map(on_device, inputs)) if inputs else call.has_device_input
    return Place.DEVICE if uses_device else Place.HOST


def _run_on_host(operation, arguments, options, place):
    if operation.overloadpacket not in LIKE:
        for tensor in tensors_in([arguments, options]):
            refuse_unfinished(tensor)
    result = operation(*arguments, **options)
    if place is Place.PINNED:
        mark(result, place)
        if operation.overloadpacket in EMPTY:
            poison(result)
    return result


def _run_on_device(operation, arguments, options):
    kind = operation.overloadpacket
    _refuse_mixed_devices(operation, arguments, options)
    if kind in EMPTY:
        return _empty(operation(*arguments, **options))
    if _is_skipped(operation):
        return _run_later(operation, arguments, options)
    if kind is aten.zeros and not streams.current_capture() and not streams.current_stream().lags:
        return allocated_on_device(untouched_zeros(arguments[0], options.get("dtype") or torch.get_default_dtype()))

    cause = _why_it_waits(operation, arguments, options)
    if cause:
        streams.wait_for_current_stream(cause)
    streams.current_capture()
    if not cause and not streams.current_stream().runs_at_once():
        return _run_later(operation, arguments, options)
    result = operation(*arguments, **options)
    for tensor in tensors_in(result):
        if not on_device(tensor):
            allocated_on_device(tensor)
    return result


def _is_skipped(operation):
    return installed().counting and operation.overloadpacket in PRODUCTS


def _empty(tensor):
    if not installed().counting:
        poison(tensor)
    elif tensor.is_contiguous():
        tensor = untouched_zeros(tensor.shape, tensor.dtype)
    else:
        tensor.zero_()
    allocated_on_device(tensor)
    return tensor


def _run_later(operation, arguments, options):
    """Returns the tensors that the operation will fill when its turn comes."""
    if operation._schema.is_mutable:
        streams.enqueue(_compute, operation, arguments, options, [])
        written = _written(operation, arguments, options)
        if not operation._schema.returns:
            return None
        return written[0] if len(written) == 1 else tuple(written)

    result = _shaped_like_result(operation, arguments, options)
    for tensor in tensors_in(result):
        allocated_on_device(tensor)
        spoil(tensor)
    streams.enqueue(_compute, operation, arguments, options, tensors_in(result))
    return result


def _compute(operation, arguments, options, targets):
    if _is_skipped(operation):
        return
    result = operation(*arguments, **options)
    for target, tensor in zip(targets, tensors_in(result), strict=False):
        target.copy_(tensor)


def _shaped_like_result(operation, arguments, options):
    """The inputs may be poison as yet, so integers are replaced by some that can index, or else divide."""
    if operation.overloadpacket in PRODUCTS:
        left, right = tensors_in(arguments)[-2:]
        return untouched_zeros((*left.shape[:-1], right.shape[-1]), left.dtype)

    def run_with(fill):
        def harmless(tensor):
            return torch.full_like(tensor, fill) if tensor.dtype in INDICES else tensor

        return operation(*map_tensors(harmless, arguments), **map_tensors(harmless, options))

    try:
        return run_with(0)
    except RuntimeError:
        return run_with(1)


def _written(operation, arguments, options):
    if not operation._schema.is_mutable:
        return []
    parameters = operation._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | options
    return [values[each.name] for each in parameters if each.alias_info and each.alias_info.is_write]


def _refuse_mixed_devices(operation, arguments, options):
    """A scalar may come from the host, and so may the indices of a tensor on the device."""
    if operation.overloadpacket in LIKE:
        return
    must_be_on_device = tensors_in(_written(operation, arguments, options))
    if operation.overloadpacket in INDEXING:
        indexed, _indices, *arguments = arguments
        must_be_on_device.append(indexed)
    must_be_on_device += [tensor for tensor in tensors_in([arguments, options]) if tensor.dim()]
    if not all(map(on_device, must_be_on_device)):
        raise MisuseError(f"{operation} at {caller()} expected all tensors to be on the same device")


def _why_it_waits(operation, arguments, options):
    kind = operation.overloadpacket
    if kind in INDEXING:
        return _why_indexing_waits(*arguments[1:])
    if kind is aten.repeat_interleave and options.get("output_size") is not None:
        return None
    if kind is aten._local_scalar_dense:
        return "item"
    if READS_ITS_DATA.intersection(operation.tags):
        return kind.__name__
    return None


def _why_indexing_waits(indices, values=None, accumulate=False, *_):
    indices = tensors_in(indices)
    has_mask = any(index.dtype in MASKS for index in indices)
    puts_host_scalar = values is not None and not on_device(values)
    if not all(map(on_device, indices)):
        return "an index from the host"
    if has_mask and len(indices) == 1 and puts_host_scalar and not accumulate:
        return None  # Torch makes this a masked_fill_.
    if has_mask:
        return "a boolean mask"
    if puts_host_scalar:
        return "a scalar that is put at indices"
    return None
