"""Copies between the host and the device."""

from functools import partial

import torch

from tests.support.pretend_gpu import streams
from tests.support.pretend_gpu.memory import Place, on_device, place_of, poison
from tests.support.pretend_gpu.state import MisuseError, caller


def copy_across(target, source, non_blocking):
    if not target.numel():
        return
    cause = _why_it_waits(target, source, non_blocking)
    if cause:
        refuse_unfinished(source)
        streams.wait_for_current_stream(cause)
        target.copy_(source)
    elif on_device(target):
        _upload(target, source, caller())
    else:
        _download(target, source)


def refuse_unfinished(tensor):
    """The host is about to read `tensor`. Through NumPy it would find poison instead."""
    arriving = getattr(tensor.untyped_storage(), "arriving", [])
    first, end = _extent(tensor)
    if any(first < other_end and other_first < end for other_first, other_end in arriving):
        raise MisuseError(f"{caller()} reads the result of a copy that nothing has waited for")


def _why_it_waits(target, source, non_blocking):
    host = source if on_device(target) else target
    if not non_blocking:
        return "a blocking copy"
    if place_of(host) is not Place.PINNED:
        return "an unpinned copy"
    # Torch converts, expands and gathers on the host, in a temporary that is not pinned.
    if host is source and (source.dtype != target.dtype or source.numel() != target.numel()):
        return "a copy that converts on the host"
    if not host.is_contiguous() and not (target.stride() == source.stride() and _is_dense(host)):
        return "a copy with gaps on the host"
    return None


def _upload(target, source, origin):
    capture = streams.current_capture()
    if capture:
        capture.record(_upload, target, source, origin)
        return
    sent = source.clone()
    streams.enqueue(torch.Tensor.copy_, target, sent)
    streams.current_stream().submit(lambda: None, on_confirmation=partial(_check_unchanged, source, sent, origin))


def _check_unchanged(source, sent, origin):
    if not torch.equal(_bytes(source), _bytes(sent)):
        raise MisuseError(f"the pinned source of the copy at {origin} was rewritten before the copy was waited for")


def _download(target, source):
    capture = streams.current_capture()
    if capture:
        capture.record(_download, target, source)
        return
    arriving = vars(target.untyped_storage()).setdefault("arriving", [])
    arriving.append(_extent(target))
    poison(target)
    under_way = torch.empty_like(target)

    def arrive():
        target.copy_(under_way)
        arriving.remove(_extent(target))

    streams.enqueue(torch.Tensor.copy_, under_way, source)
    streams.current_stream().submit(lambda: None, on_confirmation=arrive)


def _extent(tensor):
    """Returns the first address of a tensor, and the one after its last."""
    if not tensor.numel():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _is_dense(tensor):
    first, end = _extent(tensor)
    return end - first == tensor.nbytes


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)
