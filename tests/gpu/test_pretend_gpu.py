"""The pretend GPU must refuse what a real one would get wrong, or the tests that use it prove nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from tests.support.pretend_gpu.install import pretend_gpu
from tests.support.pretend_gpu.state import MisuseError


@triton.jit(do_not_specialize=["amount"])
def add(x, count, amount, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(x + offsets, tl.load(x + offsets, inside) + amount, inside)


def counting_up(count=4):
    return torch.arange(count, dtype=torch.float32, device="cuda")


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        result = function()
    return graph, result


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


# Placement


def test_results_and_views_are_where_their_inputs_are(gpu):
    x = counting_up()
    for tensor in (x[1:], x + 1, x.half(), x.new_zeros(2), x.where(x > 1, 0), x.sort().indices, torch.ones(1).to(x)):
        assert tensor.device == torch.device("cuda:0")
    for tensor in (x.cpu(), x.new_zeros(2, device="cpu"), torch.ones(1), torch.ones(1).pin_memory() + 1):
        assert tensor.device == torch.device("cpu")
        assert not tensor.is_pinned()
    assert on_another_thread(lambda: (x + 1).is_cuda)


def test_it_leaves_nothing_behind():
    with pretend_gpu():
        assert torch.cuda.is_available()
    assert not torch.cuda.is_available()
    x = torch.zeros(4)
    add[1,](x, 4, 2, BLOCK=4)
    assert x.tolist() == [2] * 4


MIXED = {
    "sum": lambda x: x + torch.ones(4),
    "pinned": lambda x: x + torch.ones(4).pin_memory(),
    "cat": lambda x: torch.cat([x, torch.ones(1)]),
    "into a host scalar": lambda x: torch.tensor(1.0).add_(x[0]),
    "host tensor at device indices": lambda x: torch.ones(4)[x.long()],
    "index_select": lambda x: x.index_select(0, torch.tensor([0])),
    "launch": lambda x: add[1,](torch.ones(4), 4, 1, BLOCK=4),
}


@pytest.mark.parametrize("name", MIXED)
def test_mixing_devices_fails(gpu, name):
    with pytest.raises(MisuseError, match=r"same device|cpu tensor"):
        MIXED[name](counting_up())


def test_numpy_cannot_see_the_device(gpu):
    with pytest.raises(TypeError, match="numpy"):
        counting_up().numpy()


def test_empty_memory_is_poison(gpu):
    assert torch.empty(3, device="cuda").isnan().all()
    assert torch.empty(3, pin_memory=True).isnan().all()
    assert (counting_up().new_empty(3, dtype=torch.int32) < -(10**9)).all()


# Waits

WAITING = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "mask": lambda x: x[x > 1],
    "list index": lambda x: x[[0, 1]],
    "host index": lambda x: x[torch.tensor([0, 1])],
    "device scalar as an index": lambda x: x[x.argmax()],
    "one element set": lambda x: x.__setitem__(0, 1.0),
    "scalar at indices": lambda x: x.__setitem__(x.long(), 1.0),
    "cpu": lambda x: x.cpu(),
    "tensor": lambda x: torch.tensor([1], device="cuda"),
    "blocking upload": lambda x: x.copy_(torch.ones(4).pin_memory()),
    "unpinned upload": lambda x: torch.ones(4).to("cuda", non_blocking=True),
    "unpinned download": lambda x: torch.ones(4).copy_(x, non_blocking=True),
    "converting upload": lambda x: x.copy_(torch.ones(4).double().pin_memory(), non_blocking=True),
    "strided upload": lambda x: x.copy_(torch.ones(8).pin_memory()[::2], non_blocking=True),
    "device": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.parametrize("name", WAITING)
def test_a_wait_is_logged_and_fails_a_capture(gpu, name):
    x = counting_up()
    WAITING[name](x)
    (wait,) = gpu.waits
    assert wait.caller.startswith("test_pretend_gpu.py")
    with pytest.raises(MisuseError, match="during a capture"):
        captured(lambda: WAITING[name](x))


def test_work_that_needs_no_wait_logs_none(gpu):
    x = counting_up()
    x[:2] = 1.0
    x[x > 2] = 7.0
    x[x.long().clamp(max=3)] * torch.tensor(2.0)
    x.repeat_interleave(torch.ones_like(x).long(), output_size=4)
    torch.ones(4).pin_memory().to("cuda", non_blocking=True).to("cpu", torch.float16, non_blocking=True)
    assert not gpu.waits


def test_a_wait_can_be_made_to_fail(gpu):
    def fail(wait):
        raise RuntimeError(wait.cause)

    gpu.before_wait = fail
    with pytest.raises(RuntimeError, match=r"Event\.synchronize"):
        torch.cuda.current_stream().record_event().synchronize()


# Copies and streams


def test_a_download_arrives_only_once_a_later_event_is_waited_for(gpu):
    x = counting_up()
    earlier = torch.cuda.current_stream().record_event()
    result = x.to("cpu", non_blocking=True)
    later = torch.cuda.current_stream().record_event()
    x += 1
    earlier.synchronize()
    assert str(result.numpy()[0]) == "nan"
    with pytest.raises(MisuseError, match="nothing has waited for"):
        result.tolist()
    on_another_thread(later.synchronize)
    assert result.tolist() == [0, 1, 2, 3]


def test_a_pinned_source_may_be_rewritten_only_after_its_copy(gpu):
    x = counting_up()
    source = torch.zeros(8, pin_memory=True)
    x.copy_(source[:4], non_blocking=True)
    source[4:] = 1
    torch.cuda.synchronize()
    source[:4] = 2
    x.copy_(source[:4], non_blocking=True)
    source.numpy()[0] = 3
    with pytest.raises(MisuseError, match="rewritten"):
        torch.cuda.synchronize()


def test_a_side_stream_works_only_when_it_is_joined(gpu):
    x = counting_up()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        doubled = x * 2
    assert doubled.isnan().all()
    torch.cuda.current_stream().wait_stream(side)
    assert doubled.tolist() == [0, 2, 4, 6]


def test_a_tensor_must_outlive_another_streams_use_of_it(gpu):
    side = torch.cuda.Stream()
    kept = counting_up()
    dropped = counting_up()
    with torch.cuda.stream(side):
        kept.add_(1)
    kept.record_stream(side)
    del kept
    side.synchronize()
    with torch.cuda.stream(side):
        dropped.add_(1)
    del dropped
    with pytest.raises(MisuseError, match="freed"):
        side.synchronize()


def test_a_stream_that_is_held_back_stops_only_what_waits_for_it(gpu):
    x = counting_up()
    side = torch.cuda.Stream()
    with gpu.hold(side):
        with torch.cuda.stream(side):
            x += 1
        done = side.record_event()
        waiter = threading.Thread(target=done.synchronize)
        waiter.start()
        assert not done.query()
        assert x.tolist() == [0, 1, 2, 3]

        torch.cuda.current_stream().wait_event(done)
        doubled = x * 2
        with pytest.raises(MisuseError, match="holds back"):
            doubled.tolist()
        assert waiter.is_alive()
    waiter.join()
    assert doubled.tolist() == [2, 4, 6, 8]


def test_elapsed_time_needs_finished_events_with_timing(gpu):
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    end.record()
    with pytest.raises(MisuseError, match="complete"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0
    with pytest.raises(MisuseError, match="enable_timing"):
        start.elapsed_time(torch.cuda.current_stream().record_event())


# Graphs


def test_a_capture_runs_nothing_and_a_replay_keeps_its_addresses_and_values(gpu):
    first = counting_up()
    settings = {"x": first, "amount": 10}

    def forward():
        add[1,](settings["x"], 4, settings["amount"], BLOCK=4)
        return settings["x"][settings["x"].argsort(descending=True)] * 2

    graph, result = captured(forward)
    assert first.tolist() == [0, 1, 2, 3]
    assert result.isnan().all()
    settings.update(x=counting_up(), amount=99)
    graph.replay()
    graph.replay()
    assert result.tolist() == [46, 44, 42, 40]
    assert settings["x"].tolist() == [0, 1, 2, 3]


def test_a_replay_fails_once_a_buffer_is_freed(gpu):
    buffers = [counting_up()]
    graph, _ = captured(lambda: buffers[0][1:] + 1)
    graph.replay()
    buffers[0] = counting_up()
    with pytest.raises(MisuseError, match="freed or moved"):
        graph.replay()


def test_a_replay_overwrites_the_results_of_later_captures_in_its_pool(gpu):
    x = counting_up()
    pool = torch.cuda.graph_pool_handle()
    first, first_result = captured(lambda: x + 1, pool)
    second, second_result = captured(lambda: x + 2, pool)
    first.replay()
    second.replay()
    assert (first_result + second_result).tolist() == [3, 5, 7, 9]
    first.replay()
    assert second_result.isnan().all()


@pytest.mark.parametrize(
    ("forks", "joins", "complaint"), [(True, True, None), (True, False, "not joined"), (False, True, "outside")]
)
def test_a_side_stream_must_be_forked_from_a_capture_and_joined(gpu, forks, joins, complaint):
    x = counting_up()
    side = torch.cuda.Stream()

    def forward():
        if forks:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            doubled = x * 2
        too_soon = doubled + 1
        if joins:
            torch.cuda.current_stream().wait_stream(side)
        return too_soon, doubled + 1

    if complaint:
        with pytest.raises(MisuseError, match=complaint):
            captured(forward)
        return
    graph, (too_soon, result) = captured(forward)
    graph.replay()
    assert too_soon.isnan().all()
    assert result.tolist() == [1, 3, 5, 7]


def test_another_thread_may_wait_only_beside_a_thread_local_capture(gpu):
    earlier = torch.cuda.current_stream().record_event()
    captured(lambda: on_another_thread(earlier.synchronize))
    with pytest.raises(MisuseError, match="during a capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        on_another_thread(earlier.synchronize)


# Launches


def test_variants_follow_tritons_own_rules(gpu, monkeypatch):
    hooked = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: hooked.append(fn.name))
    x = counting_up(64)

    def compiles(*arguments, **options):
        before = len(gpu.variants)
        add[1,](*arguments, **{"BLOCK": 16} | options)
        return len(gpu.variants) > before

    assert compiles(x, 3, 5)
    assert not compiles(x[4:], 7, 1)
    assert not compiles(x, 3, 16)
    assert compiles(x[1:], 3, 5)
    assert compiles(x, 1, 5)
    assert compiles(x, 16, 5)
    assert compiles(x.half(), 3, 5)
    assert compiles(x, 3, 5, BLOCK=32)
    assert compiles(x, 3, 5, num_warps=8)
    assert not any(variant.in_capture for variant in gpu.variants)
    captured(lambda: compiles(x, 3, 5, BLOCK=64))
    assert gpu.variants[-1].in_capture
    assert hooked == ["add"] * 8


def test_a_launch_that_cuda_or_triton_refuses_fails(gpu):
    with pytest.raises(MisuseError, match="larger than CUDA allows"):
        add[1, 65536](counting_up(), 4, 1, BLOCK=4)
    with pytest.raises(KeyError, match="unrecognised"):
        add[1,](counting_up(), 4, 1, BLOCK=4, warps=2)


def test_a_counting_gpu_runs_no_kernel_and_no_product():
    with pretend_gpu(counting=True) as gpu:
        x = torch.ones(4, 4, device="cuda")
        add[1,](x, 4, 1, BLOCK=4)
        assert x.sum().item() == 16
        assert not torch.nn.functional.linear(x, x).any()
        assert gpu.launches == ["add"]
