"""Every back end against the same float64 arithmetic, which shares no code with any of them."""

import math
import random

import pytest
import torch

from lorakeet.kernels.interface import NO_TOKEN, Draws, Slices
from lorakeet.kernels.pool import LINE, Field, PagedPool, lines
from lorakeet.kernels.reference import ReferenceKernels
from lorakeet.kernels.step import PAGE_TOKENS, StepBuffers, make_segments
from lorakeet.plan import Chunk

PARTS = 5


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


def rounded(kernels, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(kernels.dtype).double()


def activations(kernels, values):
    return values.to(kernels.device, kernels.activation_dtype, copy=True)


def assert_close(kernels, actual, expected, dtype=None):
    epsilon = torch.finfo(dtype or kernels.activation_dtype).eps
    tolerance = max(2e-5, 2 * epsilon) * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=0)


def make_pool(kernels, adapters, page_lines=4):
    """`adapters` is {slot: {part: {field: value}}}. Pages are shuffled, and unused ones hold NaN."""
    directory = torch.zeros(len(adapters) + 1, PARTS, len(Field), dtype=torch.int32)
    flats = {}
    for slot, parts in adapters.items():
        flats[slot] = [torch.zeros(1, LINE)]
        for part, terms in parts.items():
            for field, value in terms.items():
                if field is Field.SCALE:
                    directory[slot, part, field] = torch.tensor(value).view(torch.int32)
                    continue
                directory[slot, part, field] = sum(map(len, flats[slot]))
                padding = lines(value.shape[1]) * LINE - value.shape[1]
                flats[slot].append(torch.nn.functional.pad(value.float(), (0, padding)).reshape(-1, LINE))
            directory[slot, part, Field.RANK] = len(terms.get(Field.A, ()))
    pieces = [(slot, *item) for slot, flat in flats.items() for item in enumerate(torch.cat(flat).split(page_lines))]
    storage = torch.full((len(pieces) + 2, page_lines, LINE), math.nan, dtype=kernels.dtype)
    page_table = torch.zeros(len(adapters) + 1, len(storage), dtype=torch.int32)
    for page, (slot, index, piece) in zip(random.sample(range(len(storage)), len(pieces)), pieces, strict=True):
        storage[page, : len(piece)], page_table[slot, index] = piece, page
    return PagedPool(*(tensor.to(kernels.device) for tensor in (storage, page_table, directory)))


@pytest.mark.parametrize(
    ("inputs", "widths", "counts"),
    [
        (104, (96, 24, 24), [1, 1, 1, 1, 1]),
        (72, (300, 136), [3, 19, 2, 5, 7]),
        (1100, (40,), [0, 1, 0, 0, 0]),
        (2100, (70,), [37, 1, 2, 3, 0]),
        (64, (2200,), [2, 2, 0, 4, 0]),
        (72, (40, 2100), [2] + [1] * 19),  # Enough adapters to run beside the base product.
    ],
)
def test_linear(kernels, inputs, widths, counts):
    def low_rank(rank, width):
        a, b = rounded(kernels, rank, inputs, scale=inputs**-0.5), rounded(kernels, rank, width, scale=rank**-0.5)
        return {Field.A: a, Field.B: b, Field.SCALE: random.uniform(-2, 2)}

    def vectors(width):
        return {field: rounded(kernels, 1, width, scale=0.3) for field in (Field.GAIN, Field.SHIFT)}

    last = len(widths)
    adapters = {
        1: {part: low_rank(rank, width) for part, (rank, width) in enumerate(zip((16, 1, 7), widths, strict=False), 1)},
        2: {last: low_rank(35, widths[-1]) | vectors(widths[-1])},
        3: {1: {Field.DENSE: rounded(kernels, widths[0], inputs, scale=inputs**-0.5)} | vectors(widths[0])},
        4: {0: low_rank(3, 8)},  # It adapts another layer.
    }
    adapters |= {slot: adapters[1 + slot % 3] for slot in range(5, len(counts))}
    slots = [slot for slot, count in enumerate(counts) for _ in range(count)]
    x, bias = rounded(kernels, len(slots), inputs), rounded(kernels, sum(widths))
    matrix = rounded(kernels, sum(widths), inputs, scale=inputs**-0.5)
    expected = x @ matrix.T + bias
    for token, slot in enumerate(slots):
        for part, y in enumerate(expected[token].split(widths), 1):
            terms = adapters.get(slot, {}).get(part, {})
            if Field.A in terms:
                y += terms[Field.SCALE] * (x[token] @ terms[Field.A].T @ terms[Field.B])
            if Field.DENSE in terms:
                y += terms[Field.DENSE] @ x[token]
            if Field.GAIN in terms:
                y.copy_(y * (1 + terms[Field.GAIN][0]) + terms[Field.SHIFT][0])

    weight = kernels.pack(matrix.to(kernels.dtype), bias.to(kernels.dtype))
    segments = make_segments(make_pool(kernels, adapters), slots, rank=35)
    assert_close(kernels, kernels.linear(activations(kernels, x), weight, Slices(1, widths), segments), expected)
    ids = torch.tensor([0, len(matrix) - 1, 17])
    assert kernels.lookup(weight, ids.to(kernels.device)).cpu().double().equal(matrix[ids])


@pytest.mark.parametrize("width", [24, 104, 576])
@pytest.mark.parametrize("adds", [False, True])
def test_norm(kernels, width, adds):
    slots = [0] * 9 + [1, 1, 2]
    residual, update = rounded(kernels, len(slots), width), rounded(kernels, len(slots), width) * adds
    weight, change = rounded(kernels, width), rounded(kernels, 1, width)
    segments = make_segments(make_pool(kernels, {1: {2: {Field.DENSE: change}}, 2: {}}), slots, rank=1)
    total = residual + update
    expected = total / (total.square().mean(1, keepdim=True) + 1e-5).sqrt()
    expected *= weight + change * (torch.tensor(slots) == 1)[:, None]

    stream, added = activations(kernels, residual), activations(kernels, update) if adds else None
    assert_close(
        kernels, kernels.add_rms_norm(stream, added, weight.float().to(kernels.device), 1e-5, 2, segments), expected
    )
    assert_close(kernels, stream, total)


def test_swiglu(kernels):
    gate_up = rounded(kernels, 11, 2 * 1100, scale=4)
    gate_up[0, :4] = torch.tensor([-200, 200, 0, -88])
    gate, up = gate_up.chunk(2, dim=1)
    segments = make_segments(make_pool(kernels, {}), [0] * 11, rank=0)
    assert_close(kernels, kernels.swiglu(activations(kernels, gate_up), segments), gate * gate.sigmoid() * up)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 24), (2, 2, 72), (5, 1, 64), (1, 1, 104)])
def test_attention_over_chunks_and_decoding(kernels, heads, kv_heads, dim):
    steps = [{0: 37, 2: 1}, {0: 100, 1: 16, 2: 1}, {0: 1, 1: 1, 2: 1}, {0: 1, 1: 1, 2: 1}, {1: 1}]
    length, row_pages = 140, 9
    angles = torch.rand(length, dim // 2).double() * 6
    qkv = rounded(kernels, 3, length, heads + 2 * kv_heads, dim)
    q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=2)
    q, k = (torch.complex(*x.chunk(2, -1)) * torch.polar(angles**0, angles)[:, None] for x in (q, k))
    q, k, v = (x.transpose(1, 2) for x in (torch.cat([q.real, q.imag], -1), torch.cat([k.real, k.imag], -1), v))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    rope = torch.cat([angles.cos(), angles.sin()], 1).float().to(kernels.device)
    cache = kernels.allocate((3 * row_pages, *kernels.kv_page_shape(kv_heads, dim)), kernels.dtype)
    cache.fill_(math.nan)  # As an earlier request may have left it.
    page_table = torch.randperm(3 * row_pages).view(3, -1).int().to(kernels.device)
    assert row_pages * PAGE_TOKENS >= length
    buffers, done = StepBuffers(make_pool(kernels, {}), page_table, 128), [0, 0, 0]
    for counts in steps:
        chunks = [Chunk(0, row, done[row], count, 0, 0) for row, count in counts.items()]
        places = [(chunk.row, chunk.start + at) for chunk in chunks for at in range(chunk.count)]
        rows, positions = torch.tensor(places).T
        shape = kernels.step_shape(len(rows), len(chunks), 0, heads // kv_heads, 128)
        padded = torch.nn.functional.pad(qkv[rows, positions].flatten(1), (0, 0, 0, shape.tokens - len(rows)))
        out = kernels.attention(activations(kernels, padded), cache, rope, heads, buffers.prepare(chunks, shape))
        assert_close(kernels, out[: len(rows)], expected[rows, :, positions].flatten(1), kernels.dtype)
        done = [count + counts.get(row, 0) for row, count in enumerate(done)]


def draw(kernels, logits, settings, keys):
    """Each setting is (temperature, top_k, top_p, min_p)."""
    floats = [(t and 1 / t, p, math.log(least) if least else -math.inf) for t, _, p, least in settings]
    integers = torch.cat([torch.tensor([[setting[1]] for setting in settings]), keys], 1).int()
    draws = Draws(torch.tensor(floats).to(kernels.device), integers.to(kernels.device))
    return kernels.sample(logits.to(kernels.device), draws).cpu()


def test_sampling_agrees_with_the_reference(kernels):
    settings = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (5, 7, 1, 0),
        (2, 0, 0.3, 0),
        (3, 40, 0.8, 0),
        (4, 0, 1, 0.5),
        (1e-30, 0, 1, 0),
    ]
    settings = [*settings, (9, 1, 1, 0), (9, 0, 1e-9, 0), (1e30, 4201, 1, 0)] * 2
    logits, keys = 3 * torch.randn(len(settings), 4201), torch.randint(-(2**31), 2**31, (len(settings), 2))
    logits[:, 5:900] = -math.inf
    tokens = draw(kernels, logits, settings, keys)
    assert tokens.equal(draw(ReferenceKernels(torch.device("cpu"), torch.float32), logits, settings, keys))
    assert tokens[[0, 6, 7, 8]].tolist() == logits[[0, 6, 7, 8]].argmax(1).tolist()


def test_sampling_flags_logits_that_are_not_numbers(kernels):
    logits = torch.randn(8, 301)
    logits[[0, 4], 300], logits[[1, 5], 3], logits[[2, 6]] = math.nan, math.inf, -math.inf
    tokens = draw(kernels, logits, [(0, 0, 1, 0)] * 4 + [(1, 5, 0.5, 0)] * 4, torch.zeros(8, 2))
    assert (tokens == NO_TOKEN).tolist() == [True, True, True, False] * 2
