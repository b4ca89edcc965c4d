import gc
import subprocess
import weakref
from contextlib import closing
from pathlib import Path

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.arguments import Struct
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.cpu.memory import Workspace
from lorakeet.kernels.interface import MAX_SLICES, NO_TOKEN, Activation, Draws, Heads, Slices
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.kernels.step import PAGE_TOKENS, TILE_TOKENS, QueryBlock, RowSpan, StepBuffers, TokenTile, make_segments
from lorakeet.link.chunks import Chunk
from tests.kernels.test_parity import draw
from tests.support.tools import need


@pytest.mark.parametrize("setting", [(1.0, 0, 1, 0), (0.7, 9, 1, 0), (1.5, 0, 0.7, 0), (2.0, 20, 0.9, 0.2)])
def test_draws_follow_the_distribution_of_transformers(setting):
    torch.manual_seed(0)
    logits, count = 1.5 * torch.randn(1, 50), 40_000
    temperature, top_k, top_p, min_p = setting
    warped = logits
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 50),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        warped = warper(None, warped)
    expected = count * warped.softmax(1)[0]

    keys = torch.randint(-(2**31), 2**31, (count, 2))
    seen = draw(NativeKernels(torch.float32, 2), logits.repeat(count, 1), [setting] * count, keys).bincount(
        minlength=50
    )
    assert (seen > 0).equal(expected > 0)
    assert ((seen - expected).abs() <= 4.5 * expected.sqrt()).all()


def test_a_buffer_is_used_again_only_when_no_view_of_it_is_left():
    workspace = Workspace()
    first = workspace.take(4, 100)
    address, view = first.data_ptr(), first[1:]
    del first
    second = workspace.take(4, 100)
    assert second.data_ptr() != address
    del view
    assert workspace.take(4, 100).data_ptr() == address


def field_names(struct):
    return tuple(name for name, _ in calls.ffi.typeof(struct).fields)


def test_the_header_agrees_with_what_all_back_ends_share():
    shared = {
        "LINE": LINE,
        "PAGE_TOKENS": PAGE_TOKENS,
        "TILE_TOKENS": TILE_TOKENS,
        "MAX_SLICES": MAX_SLICES,
        "NO_TOKEN": NO_TOKEN,
    }
    assert {name: getattr(calls.constants, name) for name in shared} == shared
    assert field_names("Entry") == tuple(field.name.lower() for field in Field)
    assert field_names("TokenTile") == TokenTile._fields
    assert field_names("QueryBlock") == QueryBlock._fields
    assert field_names("RowSpan") == RowSpan._fields


def test_a_tensor_of_the_wrong_type_never_reaches_a_kernel():
    kernels = NativeKernels(torch.float32, 2)
    logits = torch.zeros(2, 8)
    floats = torch.zeros(2, 3)
    integers = torch.zeros(2, 3, dtype=torch.int32)
    with pytest.raises(TypeError, match=r"SampleCall\.integers takes a tensor of torch\.int32, not of torch\.int64"):
        kernels.sample(logits, Draws(floats, integers.long()))
    for wrong_logits in (logits.half(), logits[:, ::2]):
        with pytest.raises(TypeError, match="float32 activations with contiguous rows"):
            kernels.sample(wrong_logits, Draws(floats, integers))


def test_a_call_must_name_every_field():
    with pytest.raises(TypeError, match="SampleCall has the fields"):
        Struct(calls.ffi.typeof("SampleCall")).new({"count": 1})


def test_multiply_gives_a_row_the_same_bits_in_any_batch():
    kernels = NativeKernels(torch.float32, 2)
    x = torch.randn(23, 300)
    matrix = torch.randn(37, 300)
    one_by_one = torch.cat([kernels.multiply(row, matrix) for row in x.split(1)])
    assert kernels.multiply(x, matrix).equal(one_by_one)


def test_a_replay_keeps_its_memory_alive_and_to_itself():
    kernels = NativeKernels(torch.float32, 2)
    x = torch.zeros(3, 40)
    matrix = torch.randn(40, 40)

    def capture_two_layers():
        weight = kernels.pack(matrix)
        slices = Slices(0, (40,))
        segments = make_segments(PagedPool.empty(), [0] * 3, rank=0)

        def forward():
            hidden = kernels.linear(x, weight, slices, segments)
            return kernels.linear(hidden, weight, slices, segments)

        return kernels.capture(forward), weakref.ref(weight)

    replay, weight_reference = capture_two_layers()
    gc.collect()
    assert weight_reference() is not None

    bystander = kernels.multiply(torch.ones(3, 40), matrix)
    before = bystander.clone()
    torch.testing.assert_close(replay(), torch.zeros(3, 40))
    x.normal_()
    torch.testing.assert_close(replay(), x @ matrix.T @ matrix.T, atol=1e-3, rtol=0)
    assert bystander.equal(before)


def test_a_replay_scales_adds_joins_and_gates_only_the_tokens_of_its_step():
    kernels = NativeKernels(torch.float32, 2)
    x = torch.zeros(5, 40)
    factors = torch.zeros(5, 1)
    segments = make_segments(PagedPool.empty(), [0], rank=0)

    def forward():
        y = kernels.join([x[:, 20:], x[:, :20]], segments)
        kernels.scale(y, factors, segments)
        kernels.add(y, x, segments)
        kernels.scale(x, 2.0, segments)
        return kernels.gate(y, x, Activation.SIGMOID, segments)

    replay = kernels.capture(forward)
    before = x.normal_().clone()
    factors.normal_()
    segments.token_count.fill_(3)
    expected = (before.roll(20, dims=1) * factors + before) * (2 * before).sigmoid()
    torch.testing.assert_close(replay()[:3], expected[:3])
    assert x[3:].equal(before[3:])


@pytest.mark.parametrize(("dim", "behind"), [(256, 1000), (200, 250), (40, 1000)])
def test_threads_that_share_a_lone_token_s_attention_give_the_bits_of_a_whole_prompt(dim, behind):
    kernels = NativeKernels(torch.float32, 2)
    length = 900
    heads = Heads(count=4, dim=dim, scale=0.1, behind=behind)
    qkv = torch.randn(length, 6 * dim)
    pages = length // PAGE_TOKENS + 1
    cache = kernels.allocate((pages, *kernels.kv_page_shape(1, dim)), torch.float32)
    buffers = StepBuffers(PagedPool.empty(), torch.randperm(pages).int()[None], length, [])

    def attend_from(start):
        shape = kernels.step_shape(length - start, spans=1, rank=0, group=4, max_tokens=length - start)
        step = buffers.prepare([Chunk(0, 0, start, length - start, 0, 0)], shape)
        return kernels.attention(qkv[start:].clone(), cache, heads, step)

    whole = attend_from(0)
    assert attend_from(length - 1).equal(whole[-1:])


def test_the_fastest_build_that_the_processor_can_run_is_chosen():
    words = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw"}
    needs = {
        "portable": set(),
        "neon_dotprod": {"asimddp"},
        "avx2": avx2,
        "avx_vnni": avx2 | {"avx_vnni"},
        "avx512": avx512,
        "avx512_vnni": avx512 | {"avx512_vnni"},
        "avx512_bf16": avx512 | {"avx512_vnni", "avx512_bf16", "AuthenticAMD"},
    }
    expected = tuple(build for build, needed in needs.items() if needed <= words)
    assert calls.runnable_builds() == expected
    assert NativeKernels(torch.float32, 1).name == expected[-1]


@pytest.mark.parametrize(
    ("processor", "expected"), [("cortex-a72", ("portable",)), ("neoverse-n1", ("portable", "neon_dotprod"))]
)
def test_an_arm_processor_runs_the_builds_that_it_has_the_instructions_for(
    emulated_builds, monkeypatch, processor, expected
):
    torch.manual_seed(0)
    x = torch.randn(5, 70)
    matrix = torch.randn(40, 70)
    with closing(emulated_builds.open_arm("portable", processor)) as library:
        monkeypatch.setattr(calls, "open_build", lambda _: library)
        assert calls.runnable_builds() == expected
        product = NativeKernels(torch.float32, 2, build="portable").multiply(x, matrix)
    torch.testing.assert_close(product, x @ matrix.T)


def test_a_kernel_that_touches_no_memory_of_the_test_fails_it(emulated_builds):
    library = emulated_builds.open_arm("portable", "cortex-a72")
    library.scale(calls.ffi.new("ScaleCall *"))
    with pytest.raises(RuntimeError, match="scale touched 0x0, where there is no memory"):
        library.close()


@pytest.fixture(scope="module")
def pool_check(tmp_path_factory):
    need("c++")
    program = tmp_path_factory.mktemp("pool") / "pool_check"
    native = calls.HEADER.parent
    sources = [Path(__file__).with_name("pool_check.cpp"), native / "threads.cpp"]
    subprocess.run(["c++", "-std=c++20", "-O1", "-pthread", "-I", native, *sources, "-o", program], check=True)
    return program


@pytest.mark.parametrize(("threads", "jobs"), [(2, 20_000), (3, 20_000), (70, 300)])
def test_the_thread_pool_runs_each_task_once(pool_check, threads, jobs):
    subprocess.run([pool_check, str(threads), str(jobs)], check=True, timeout=120)
