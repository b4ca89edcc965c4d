"""Answers Python's questions about devices, and turns its requests for one into work on the CPU."""

import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.pretend_gpu import streams
from tests.support.pretend_gpu.copies import copy_across, refuse_unfinished
from tests.support.pretend_gpu.memory import Place, mark, on_device, place_of, plainly, tensors_in
from tests.support.pretend_gpu.state import MisuseError, installed

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
ONLY_DESCRIBE = {Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.__len__, Tensor.stride, Tensor.numel}


class Call(threading.local):
    """What the operations below a Python call cannot see for themselves, since they are told of the CPU alone."""

    asked_place = None
    has_device_input = False


call = Call()


def allocated_on_device(tensor):
    storage = mark(tensor, Place.DEVICE).untyped_storage()
    storage.streams = [streams.current_stream()]
    capture = streams.current_capture()
    if capture:
        capture.allocations.append(tensor)
    return tensor


class Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if not installed():  # This thread has outlived it.
            return function(*arguments, **options)
        if function in STAND_INS:
            return STAND_INS[function](*arguments, **options)
        if function in ONLY_DESCRIBE:
            return function(*arguments, **options)
        if function in FROM_DATA:
            return _from_data(function, arguments, options)

        call.asked_place = _take_place(options)
        call.has_device_input = any(map(on_device, tensors_in([arguments, options])))
        try:
            return function(*arguments, **options)
        finally:
            call.asked_place = None
            call.has_device_input = False


def _place_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return Place.HOST
    if device.index:
        raise MisuseError(f"an executor sees one GPU, and {device} is not it")
    return Place.DEVICE


def _take_place(options):
    """Removes the wish for a GPU or for pinned memory from a call's options, and returns it."""
    place = None
    if options.get("device") is not None:
        place = _place_named(options["device"])
    if place is Place.DEVICE:
        options["device"] = CPU
    if options.pop("pin_memory", False):
        if place is Place.DEVICE:
            raise MisuseError("only dense CPU tensors can be pinned")
        return Place.PINNED
    return place


def _from_data(function, arguments, options):
    place = _take_place(options)
    given = tensors_in(arguments)
    if place is None and given and on_device(given[0]) and not isinstance(arguments[0], list | tuple):
        place = Place.DEVICE
    tensor = function(*arguments, **options)
    if place is Place.PINNED:
        return _pin(tensor)
    if place is None:
        return tensor
    return _to(tensor, GPU if place is Place.DEVICE else CPU)


def _to(tensor, *arguments, copy=False, **options):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], Tensor):
        device = _device(arguments[0])
    dtype = dtype or tensor.dtype
    memory_format = memory_format or torch.preserve_format
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    to_device = on_device(tensor) if device is None else _place_named(device) is Place.DEVICE
    if to_device == on_device(tensor):
        return tensor.to(dtype, copy=copy, memory_format=memory_format)

    with plainly():
        target = torch.empty_like(tensor, dtype=dtype, memory_format=memory_format)
        if to_device:
            allocated_on_device(target)
        elif non_blocking:
            mark(target, Place.PINNED)
        copy_across(target, tensor, non_blocking)
    return target


def _pin(tensor):
    if on_device(tensor):
        raise MisuseError("only dense CPU tensors can be pinned")
    if place_of(tensor) is Place.PINNED:
        return tensor
    return mark(tensor.clone(), Place.PINNED)


def _device(tensor):
    return GPU if on_device(tensor) else tensor.device


def _tolist(tensor):
    if on_device(tensor) and tensor.numel():
        streams.wait_for_current_stream("tolist")
    refuse_unfinished(tensor)
    with plainly():
        return tensor.tolist()


def _numpy(tensor, force=False):
    if force:
        return _to(tensor, CPU).numpy(force=True)
    if on_device(tensor):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return tensor.numpy()


def _array(tensor, dtype=None):
    array = _numpy(tensor)
    return array if dtype is None else array.astype(dtype, copy=False)


def record_stream(tensor, stream):
    if not on_device(tensor):
        raise MisuseError("record_stream takes a tensor on the device")
    tensor.untyped_storage().streams.append(stream)
    stream.submit(lambda: tensor)  # This keeps it for the work that the stream has already.


STAND_INS = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: on_device,
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor) == CPU,
    Tensor.is_pinned: lambda tensor: place_of(tensor) is Place.PINNED,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor, **options: _to(tensor, CPU, **options),
    Tensor.cuda: lambda tensor, device=GPU, **options: _to(tensor, device, **options),
    Tensor.pin_memory: _pin,
    Tensor.tolist: _tolist,
    Tensor.numpy: _numpy,
    Tensor.__array__: _array,
}
