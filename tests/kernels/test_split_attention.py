"""Triton's attention over rows that are long enough to be split, against float64."""

import math
from dataclasses import replace

import pytest
import torch

from lorakeet.kernels.gpu import attention
from lorakeet.kernels.gpu.attention import CANDIDATES, TileSizes
from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.gpu.tuning import Tuning
from lorakeet.kernels.interface import FP8_CACHE, UNLIMITED, Heads
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.step import PAGE_TOKENS, StepBuffers, move_back
from lorakeet.link.chunks import Chunk

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float16  # The interpreter cannot multiply bfloat16.
ROWS = 4
MAX_TOKENS = 32
FINEST = TileSizes(part_keys=128)


class Layer:
    """One layer of attention, whose cache already holds random keys and values for every position."""

    def __init__(self, *, count=4, kv_heads=1, dim=24, context=720, fp8=False, sizes=FINEST, **options):
        torch.manual_seed(0)
        self.kernels = TritonKernels(DEVICE, DTYPE, Tuning(attention=sizes))
        self.heads = Heads(count=count, dim=dim, scale=2 * dim**-0.5, stores=False, **options)
        self.group = count // kv_heads
        self.page_table = torch.randperm(ROWS * context // PAGE_TOKENS).view(ROWS, -1)
        self.buffers = StepBuffers(PagedPool.empty(), self.page_table.int().to(DEVICE), MAX_TOKENS, rope_widths=[])

        self.pages = torch.randn(self.page_table.numel(), kv_heads, 2, PAGE_TOKENS, dim).to(DTYPE)
        self.exact_pages = self.pages.double()
        if fp8:
            scales = torch.rand(2, kv_heads) + 0.5
            self.heads = replace(self.heads, kv_scales=scales.to(DEVICE))
            self.exact_pages = self.pages.to(torch.float8_e4m3fn).double() * scales.T[:, :, None, None]
            self.pages = self.pages.to(torch.float8_e4m3fn).view(FP8_CACHE)
        self.cache = torch.empty_like(self.pages, device=DEVICE)
        self.queries = torch.empty(MAX_TOKENS, count * dim, dtype=DTYPE, device=DEVICE)

    def prepare(self, chunks):
        tokens = sum(chunk.count for chunk in chunks)
        return self.buffers.prepare(chunks, self.kernels.step_shape(tokens, len(chunks), 0, self.group, MAX_TOKENS))

    def attend(self, step):
        return self.kernels.attention(self.queries[: step.shape.tokens], self.cache, self.heads, step)

    def check(self, chunks, attend):
        """Whatever `chunks` may not read holds NaN while `attend` runs."""
        tokens = sum(chunk.count for chunk in chunks)
        self.queries.fill_(math.nan)[:tokens].normal_()
        self.cache.fill_(127 if self.cache.dtype == FP8_CACHE else math.nan)
        for chunk in chunks:
            seen = torch.arange(max(0, chunk.start - self.heads.behind), chunk.start + chunk.count)
            pages = self.page_table[chunk.row, seen // PAGE_TOKENS]
            self.cache[pages, :, :, seen % PAGE_TOKENS] = self.pages[pages, :, :, seen % PAGE_TOKENS].to(DEVICE)

        y = attend().cpu().double()
        queries = self.queries[:tokens].cpu().double().split([chunk.count for chunk in chunks])
        for chunk, own_queries, actual in zip(chunks, queries, y[:tokens].split(list(map(len, queries))), strict=True):
            expected = self._expected(chunk, own_queries)
            tolerance = 2 * torch.finfo(DTYPE).eps * expected.abs().max().item()
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
        assert y[tokens:].eq(0).all()

    def _expected(self, chunk, queries):
        length = chunk.start + chunk.count
        row = self.exact_pages[self.page_table[chunk.row]].permute(2, 1, 0, 3, 4).flatten(2, 3)
        keys, values = row[:, :, :length].repeat_interleave(self.group, dim=1)
        scores = torch.einsum("qhd,hkd->hqk", queries.unflatten(1, (self.heads.count, -1)), keys) * self.heads.scale
        distance = torch.arange(length) - torch.arange(chunk.start, length)[:, None]
        visible = (distance <= self.heads.ahead) & (distance >= -self.heads.behind)
        return torch.einsum("hqk,hkd->qhd", scores.where(visible, -math.inf).softmax(-1), values).flatten(1)


def chunks_of(*spans):
    """Each span is (row, start, count)."""
    return [Chunk(0, row, start, count, 0, 0) for row, start, count in spans]


def check_split_step(layer, chunks):
    step = layer.prepare(chunks)
    assert step.work.join_count > 0
    layer.check(chunks, lambda: layer.attend(step))


DECODING = chunks_of((2, 5, 1), (0, 701, 1), (3, 255, 1))
DRAFTS_AND_A_PROMPT = chunks_of((1, 530, 1), (3, 0, 18), (0, 700, 5), (2, 400, 2))


@pytest.mark.parametrize("chunks", [DECODING, DRAFTS_AND_A_PROMPT], ids=["decoding", "mixed"])
@pytest.mark.parametrize(
    "options",
    [
        {"count": 6, "kv_heads": 2},
        {"behind": 300},  # It has fewer parts than were planned.
        {"behind": 20},  # It has only one.
        {"fp8": True, "behind": 400},
    ],
    ids=str,
)
def test_long_rows_among_short_ones(options, chunks):
    check_split_step(Layer(**options), chunks)


def test_a_split_block_of_several_tiles():
    check_split_step(Layer(count=8, dim=512, context=400), chunks_of((1, 390, 3)))


def test_a_split_block_that_sees_ahead():
    check_split_step(Layer(count=16, ahead=UNLIMITED), chunks_of((1, 600, 7)))


def test_an_fp8_cache_with_an_odd_head_size():
    check_split_step(Layer(dim=17, fp8=True, context=272), chunks_of((1, 260, 1)))


def test_joining_takes_turns_at_tokens_and_at_parts(monkeypatch):
    monkeypatch.setattr(attention, "JOIN_PROGRAMS", 2)
    monkeypatch.setattr(attention, "JOIN_VALUES", 64)
    check_split_step(Layer(), chunks_of((0, 700, 2), (1, 400, 3)))


@pytest.mark.parametrize("sizes", CANDIDATES, ids=str)
def test_each_candidate(sizes):
    check_split_step(Layer(count=8, context=1040, sizes=sizes), chunks_of((0, 1030, 3)))


@pytest.mark.parametrize(
    ("captured", "replayed"),
    [
        (chunks_of((0, 0, 1), (1, 0, 1), (2, 0, 1), (3, 0, 1)), DECODING),
        (chunks_of((0, 0, 8)), chunks_of((3, 600, 1), (1, 9, 1), (2, 290, 2), (0, 0, 1))),
    ],
    ids=["decoding", "mixed"],
)
def test_a_replay_serves_other_rows_and_lengths(captured, replayed):
    layer = Layer()
    step = layer.prepare(captured)
    layer.check(captured, lambda: layer.attend(step))
    replay = layer.kernels.capture(lambda: layer.attend(step))
    for chunks in (replayed, captured):
        assert layer.prepare(chunks).shape == step.shape
        layer.check(chunks, replay)


def test_a_step_moved_back_reads_only_what_the_shorter_rows_see():
    layer = Layer(behind=300)
    step = layer.prepare(chunks_of((0, 260, 1), (1, 520, 1)))
    move_back(step, torch.tensor([16, 9], dtype=torch.int32, device=DEVICE))
    layer.check(chunks_of((0, 244, 1), (1, 511, 1)), lambda: layer.attend(step))


@pytest.mark.parametrize(
    ("field", "value"), [("part_keys", 0), ("part_keys", 1 << 40), ("key_bytes", 96), ("decode_stages", 0)]
)
def test_invalid_sizes_are_refused(field, value):
    with pytest.raises(ValueError, match=f"{field} must be .*, not {value}"):
        TileSizes(**{field: value})
