"""Every back end against the same float64 arithmetic, which shares no code with any of them."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from lorakeet.kernels.interface import (
    FP8_CACHE,
    NO_TOKEN,
    UNLIMITED,
    Activation,
    Convolution,
    Draws,
    Heads,
    Norm,
    Slices,
)
from lorakeet.kernels.pool import LINE, Field, PagedPool, lines
from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.kernels.reference import ReferenceKernels
from lorakeet.kernels.step import PAGE_TOKENS, StepBuffers, make_segments
from lorakeet.link.chunks import Chunk

MODULES = 5


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


def rounded(kernels, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(kernels.dtype).double()


def exact_inputs(tokens, width, code):
    """Whole numbers, half of them 127 in size, so that rounding a block of them to bytes changes nothing."""
    x = torch.randint(-127, 128, (tokens, width))
    x = torch.where(torch.rand(tokens, width) < 0.5, x, 127 * torch.where(x < 0, -1, 1))
    x[1:2] = 127  # These two give the largest sums.
    x[2:3] = -127
    if code in (Code.INT8, Code.TABLE4):  # For these, some builds also keep the sum of each two neighbours within 127.
        first = x[:, 0 : width - 1 : 2]
        second = x[:, 1::2]
        second.copy_((first + second).clamp(-127, 127) - first)
    return x.double()


def activations(kernels, values):
    return values.to(kernels.device, kernels.activation_dtype, copy=True)


def columns(kernels, values):
    """Returns activations that are some columns of a wider matrix, whose other columns hold NaN."""
    wider = activations(kernels, functional.pad(values, (8, 75), value=math.nan))
    return wider[:, 8:-75]


def interleaved(kernels, pages, shape, dtype):
    """Returns one layer's pages, with other layers' between them. All hold NaN, as an earlier request may leave."""
    layers = kernels.allocate((pages, 3, *shape), dtype)
    layers.fill_(127 if dtype == FP8_CACHE else math.nan)
    return layers[:, 1]


def floats(kernels, values):
    return values.to(kernels.device, torch.float32)


def assert_close(kernels, actual, expected, dtype=None):
    epsilon = torch.finfo(dtype or kernels.activation_dtype).eps
    tolerance = max(2e-5, 2 * epsilon) * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=0)


def make_pool(kernels, adapters, page_lines=4):
    """`adapters` is {slot: {part: {field: value}}}. Pages are shuffled, and unused ones hold NaN."""
    directory = torch.zeros(len(adapters) + 1, MODULES, len(Field), dtype=torch.int32)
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
                flats[slot].append(functional.pad(value.float(), (0, padding)).reshape(-1, LINE))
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
    y = kernels.linear(columns(kernels, x), weight, Slices(1, widths), segments)
    if weight.data.dtype is torch.int16:  # Its inputs and weights are rounded: see test_pair_products.py.
        torch.testing.assert_close(y.double(), expected, atol=2e-4 * expected.abs().max().item(), rtol=0)
    else:
        assert_close(kernels, y, expected)
    ids = torch.tensor([0, len(matrix) - 1, 17])
    table = kernels.pack_table(matrix.to(kernels.dtype))
    assert kernels.lookup(table, ids.to(kernels.device)).cpu().double().equal(matrix[ids])


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 104, 3), (19, 1, 72), (40, 35, 151)])
def test_multiply(kernels, tokens, inputs, outputs):
    """Both sides are transposed views, as an adapter's matrices may be."""
    x = torch.randn(inputs, tokens).T
    matrix = torch.randn(inputs, outputs).T
    y = kernels.multiply(x.to(kernels.device), matrix.to(kernels.device))
    assert y.dtype == torch.float32
    assert_close(kernels, y, x.double() @ matrix.double().T, torch.float32)


@pytest.mark.parametrize("code", Code)
@pytest.mark.parametrize(("tokens", "group", "zeros", "shuffled"), [(1, 104, 0, 0), (7, 32, 1, 0), (40, 13, 1, 1)])
def test_quantized_linear(kernels, code, tokens, group, zeros, shuffled):
    outputs, inputs, top = 151, 104, -code.lowest
    values = torch.randint(-top, top, (outputs, inputs), dtype=torch.int8)
    if code is Code.FP8:
        values[values & 127 == 127] = 0  # NaN
    exact = values.view(torch.float8_e4m3fn).double() if code is Code.FP8 else values.double()
    table = None
    if code is Code.TABLE4:
        table = (torch.randperm(16) - top) * 0.75  # Its numbers are exact in 16 bits, as the integers are.
        values += top
        exact = table.double()[values.long()]
    groups = torch.randint(8, (inputs,)) if shuffled else torch.arange(inputs) // group
    scales = torch.rand(outputs, 8) / top
    points = torch.randint(-top, top, (outputs, 8)).float() * zeros * (code is not Code.FP8)
    matrix = (exact - points[:, groups]) * scales[:, groups]
    x = exact_inputs(tokens, inputs, code) / 64
    bias, a, b = (rounded(kernels, *shape) for shape in ((outputs,), (2, inputs), (2, outputs)))

    weight = kernels.pack(Quantized(code, values, scales, groups, points, table), bias.to(kernels.dtype))
    pool = make_pool(kernels, {1: {0: {Field.A: a, Field.B: b, Field.SCALE: 0.1}}})
    y = kernels.linear(columns(kernels, x), weight, Slices(0, (outputs,)), make_segments(pool, [1] * tokens, 2))
    assert_close(kernels, y, x @ matrix.T + bias + 0.1 * x @ a.T @ b)
    assert weight.data.nbytes < 2 * values.numel() * (0.5 if code.is_nibble else 1)
    if not shuffled:
        ids = torch.tensor([0, 9, 150, 17])
        assert_close(kernels, kernels.lookup(weight, ids.to(kernels.device)), matrix[ids])


@pytest.mark.parametrize("width", [24, 104, 576])
@pytest.mark.parametrize(("adds", "centres"), [(False, False), (True, False), (True, True)])
def test_norm(kernels, width, adds, centres):
    slots = [0] * 9 + [1, 1, 2]
    residual, update = rounded(kernels, len(slots), width), rounded(kernels, len(slots), width) * adds
    weight, bias, weight_change, bias_change = rounded(kernels, 4, 1, width)
    terms = {Field.DENSE: weight_change} | ({Field.SHIFT: bias_change} if centres else {})
    segments = make_segments(make_pool(kernels, {1: {2: terms}, 2: {}}), slots, rank=1)
    total, adapted = residual + update, (torch.tensor(slots) == 1)[:, None]
    expected = (functional.layer_norm if centres else functional.rms_norm)(total, [width], eps=1e-5)
    expected = expected * (weight + weight_change * adapted) + (bias + bias_change * adapted) * centres

    norm = Norm(floats(kernels, weight[0]), floats(kernels, bias[0]) if centres else None, 1e-5, 2)
    stream, added = columns(kernels, residual), activations(kernels, update) if adds else None
    assert_close(kernels, kernels.add_norm(stream, added, norm, segments), expected)
    assert_close(kernels, stream, total)
    heads = activations(kernels, total.repeat(1, 4))
    kernels.norm_heads(heads[:, width : 3 * width], norm, segments)
    assert_close(kernels, heads, torch.cat([total, expected, expected, total], 1))


def test_a_norm_without_a_module_ignores_adapters(kernels):
    x = rounded(kernels, 3, 40)
    changes = {module: {Field.DENSE: rounded(kernels, 1, 40)} for module in range(MODULES)}
    segments = make_segments(make_pool(kernels, {1: changes, 2: changes}), [0, 1, 2], rank=1)
    norm = Norm(floats(kernels, torch.ones(40)), None, 1e-5, None)
    y = kernels.add_norm(activations(kernels, x), None, norm, segments)
    assert_close(kernels, y, functional.rms_norm(x, [40], eps=1e-5))


def test_scale_add_and_join(kernels):
    x, update = rounded(kernels, 2, 11, 107)
    factors = torch.rand(11, 1)
    segments = make_segments(make_pool(kernels, {}), [0] * 11, rank=0)
    wider = activations(kernels, x.repeat(1, 4))
    kernels.scale(wider[:, :107], 0.3, segments)
    kernels.scale(wider[:, 107:214], floats(kernels, factors), segments)
    kernels.add(wider[:, 214:321], columns(kernels, update), segments)
    assert_close(kernels, wider, torch.cat([x * 0.3, x * factors, x + update, x], 1))

    joined = kernels.join([wider[:, 5:8], wider, wider[:, 300:]], segments)
    assert joined.equal(torch.cat([wider[:, 5:8], wider, wider[:, 300:]], 1))
    copied = kernels.join([wider], segments)
    assert copied.equal(wider)
    assert copied.data_ptr() != wider.data_ptr()


FORMULAS = {
    Activation.SIGMOID: lambda x: 1 / (1 + torch.exp(-x)),
    Activation.SILU: lambda x: x * x.sigmoid(),
    Activation.GELU: lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    Activation.GELU_TANH: lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


@pytest.mark.parametrize("activation", Activation)
def test_activation(kernels, activation):
    x = rounded(kernels, 3, 1100).clamp(-3, 3)
    x[0, :2] = torch.tensor([-200, 0])
    segments = make_segments(make_pool(kernels, {}), [0] * 3, rank=0)
    y = kernels.activate(columns(kernels, x), activation, segments)
    assert_close(kernels, y, FORMULAS[activation](x))


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("extreme", [False, True])  # Only mild values leave a tolerance that tells the GELUs apart.
def test_gated_activation(kernels, activation, extreme):
    gate_up = rounded(kernels, 11, 2 * 1100, scale=4)
    if extreme:
        gate_up[0, :4] = torch.tensor([-200, 200, 0, -88])
    else:
        gate_up.clamp_(-3, 3)
    gate, up = gate_up.chunk(2, dim=1)
    segments = make_segments(make_pool(kernels, {}), [0] * 11, rank=0)
    y = kernels.gated_activation(activations(kernels, gate_up), activation, segments)
    assert_close(kernels, y, FORMULAS[activation](gate) * up)

    x = columns(kernels, up)
    y = kernels.gate(x, activations(kernels, gate), activation, segments)
    assert_close(kernels, y, FORMULAS[activation](gate) * up)
    assert x.cpu().double().equal(up)


LENGTH, ROW_PAGES = 140, 9
CHUNKED = [{0: 37, 2: 1}, {0: 100, 1: 16, 2: 1}, {0: 1, 1: 1, 2: 1}, {0: 1, 1: 2, 2: 1}, {1: 1}]


def ragged_steps(kernels, counts_by_row, values, pool, group=1, ropes=()):
    """Runs three rows of `values` in pieces. Row 2 has the pool's last adapter. Yields each step's input and places."""
    page_table = torch.randperm(3 * ROW_PAGES).view(3, -1).int().to(kernels.device)
    assert ROW_PAGES * PAGE_TOKENS >= LENGTH
    buffers, done = StepBuffers(pool, page_table, 128, [rope.shape[1] for rope in ropes]), [0, 0, 0]
    for counts in counts_by_row:
        slot = len(pool.directory) - 1
        chunks = [Chunk(slot * (row == 2), row, done[row], count, 0, 0) for row, count in counts.items()]
        rows, positions = torch.tensor([(c.row, c.start + at) for c in chunks for at in range(c.count)]).T
        step = buffers.prepare(chunks, kernels.step_shape(len(rows), len(chunks), slot, group, 128))
        for table, rope in zip(step.ropes, ropes, strict=True):
            table[: len(rows)] = rope[positions]
        padded = functional.pad(values[rows, positions].flatten(1), (0, 0, 0, step.shape.tokens - len(rows)))
        yield columns(kernels, padded), step, rows, positions
        done = [count + counts.get(row, 0) for row, count in enumerate(done)]


def make_heads(count, dim, **options):
    return Heads(count=count, dim=dim, **{"scale": dim**-0.5} | options)


def rotated(x, angles):
    """Turns the first values of each head, as complex numbers, by `angles` [positions, pairs]."""
    width = 2 * angles.shape[1]
    real, imaginary = x[..., :width].chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)[:, None]
    return torch.cat([turned.real, turned.imag, x[..., width:]], -1)


def through_fp8(x, scales):
    stored = (x / scales[:, None]).clamp(-448, 448).float().to(torch.float8_e4m3fn)
    return stored.double() * scales[:, None]


def attended(q, k, v, heads, lengths):
    """Takes [rows, positions, heads, dim], and returns [rows, heads, positions, dim]."""
    group = heads.count // k.shape[2]
    scores = torch.einsum("rqhd,rkhd->rhqk", q, k.repeat_interleave(group, 2)) * heads.scale
    if heads.softcap is not None:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    positions = torch.arange(LENGTH)
    distance = positions - positions[:, None]
    visible = (distance <= heads.ahead) & (distance >= -heads.behind) & (positions < lengths.view(3, 1, 1, 1))
    scores = scores.where(visible, -math.inf)
    weights = scores.softmax(-1)
    if heads.sinks is not None:
        weights *= (scores.logsumexp(-1, keepdim=True) - heads.sinks.cpu()[:, None, None]).sigmoid()
    return torch.einsum("rhqk,rkhd->rhqd", weights, v.repeat_interleave(group, 2))


def give_away_pages_behind_the_window(cache, step, heads, rows, positions):
    for row in rows.unique():
        first_seen = max(0, positions[rows == row].min() - heads.behind)
        cache[step.page_table[row, : first_seen // PAGE_TOKENS]] = 127 if cache.dtype == FP8_CACHE else math.nan


@pytest.mark.parametrize(
    ("heads", "kv_heads", "rope_widths", "fp8"),
    [
        (make_heads(6, 24, rope=0), 2, [24], False),
        (make_heads(2, 72, rope=0, behind=20), 2, [72], False),
        (make_heads(5, 64, rope=0, behind=0), 1, [16], False),
        (make_heads(1, 104, rope=0), 1, [104], False),
        (make_heads(4, 24), 2, [], True),
        (make_heads(2, 72, ahead=UNLIMITED), 2, [], False),
        (make_heads(2, 24, rope=0, behind=9, ahead=9), 1, [24], False),
        (make_heads(2, 24, rope=0, scale=0.11), 1, [24, 8], False),
        (make_heads(2, 24, rope=1, softcap=0.8, behind=70), 1, [24, 8], False),
        (make_heads(2, 24, softcap=1e4), 1, [24, 8], False),  # So high a cap must cost no precision.
        (make_heads(4, 24, scale=0.4, softcap=1.5), 2, [], True),
        (make_heads(4, 16, behind=90, sinks=torch.tensor([-30, 0, 3, 200.0])), 2, [], False),
        (make_heads(4, 256, rope=0, behind=40), 1, [64], False),
        (make_heads(2, 512, rope=0), 1, [512], False),
    ],
)
def test_attention_over_chunks_and_decoding(kernels, heads, kv_heads, rope_widths, fp8):
    angles = [torch.rand(LENGTH, width // 2).double() * 6 for width in rope_widths]
    qkv = rounded(kernels, 3, LENGTH, heads.count + 2 * kv_heads, heads.dim)
    q, k, v = qkv.split([heads.count, kv_heads, kv_heads], dim=2)
    if heads.rope is not None:
        q = rotated(q, angles[heads.rope])
        k = rotated(k, angles[heads.rope])
    if fp8:  # The scales make some values saturate, and others subnormal.
        scales = torch.tensor([[2**-8, 1], [16, 0.25]])
        k = through_fp8(k, scales[0])
        v = through_fp8(v, scales[1])
        heads = replace(heads, kv_scales=floats(kernels, scales))
    if heads.sinks is not None:
        heads = replace(heads, sinks=floats(kernels, heads.sinks))
    lengths = torch.tensor([77, 1, 33] if heads.ahead else [LENGTH] * 3)
    expected = attended(q, k, v, heads, lengths)

    page_shape = kernels.kv_page_shape(kv_heads, heads.dim)
    cache = interleaved(kernels, 3 * ROW_PAGES, page_shape, FP8_CACHE if fp8 else kernels.dtype)
    counts = [dict(enumerate(lengths.tolist()))] if heads.ahead else CHUNKED
    ropes = [torch.cat([table.cos(), table.sin()], 1) for table in angles]
    pool = make_pool(kernels, {})
    for x, step, rows, positions in ragged_steps(kernels, counts, qkv, pool, heads.count // kv_heads, ropes):
        give_away_pages_behind_the_window(cache, step, heads, rows, positions)
        queries = x[:, : heads.count * heads.dim].clone()
        out = kernels.attention(x, cache, heads, step)
        assert_close(kernels, out[: len(rows)], expected[rows, :, positions].flatten(1), kernels.dtype)
        if heads.dim != 24:  # The interpreter is slow, so only some cases run a second layer on the same cache.
            shared = kernels.attention(queries, cache, replace(heads, stores=False), step)
            assert shared[: len(rows)].equal(out[: len(rows)])


@pytest.mark.parametrize(("width", "taps", "kept", "biased"), [(104, 3, 2, False), (600, 4, 7, True)])
def test_short_convolution_over_chunks_and_decoding(kernels, width, taps, kept, biased):
    bcx, (weight, change) = rounded(kernels, 3, LENGTH, 3, width), rounded(kernels, 2, taps, width)
    bias, shift = rounded(kernels, 2, 1, width) * biased
    expected = []
    for row, (b, c, x) in enumerate(bcx.permute(0, 2, 3, 1)):
        own_weight, own_bias = weight + change * (row == 2), bias + shift * (row == 2)
        mixed = functional.conv1d(b * x, own_weight.T[:, None], own_bias[0], padding=taps - 1, groups=width)
        expected.append((c * mixed[:, :LENGTH]).T)

    pool = make_pool(kernels, {1: {3: {Field.DENSE: change, Field.SHIFT: shift}}})
    state = interleaved(kernels, 3 * ROW_PAGES, (kept, width), kernels.activation_dtype)
    layer = Convolution(floats(kernels, weight), floats(kernels, bias[0]) if biased else None, 3)
    for x, step, rows, positions in ragged_steps(kernels, CHUNKED, bcx, pool):
        out = kernels.short_conv(x, state, layer, step)
        assert_close(kernels, out[: len(rows)], torch.stack(expected)[rows, positions])


def draw(kernels, logits, settings, keys):
    """Each setting is (temperature, top_k, top_p, min_p)."""
    limits = [(t and 1 / t, p, math.log(least) if least else -math.inf) for t, _, p, least in settings]
    integers = torch.cat([torch.tensor([[setting[1]] for setting in settings]), keys], 1).int()
    draws = Draws(torch.tensor(limits).to(kernels.device), integers.to(kernels.device))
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
