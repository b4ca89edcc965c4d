"""The operations that keep a state of fixed size, on every back end, against float64 arithmetic over whole rows."""

import math
import random
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from lorakeet.kernels.gpu.delta import rule as triton_rule
from lorakeet.kernels.interface import Convolution, DeltaRule
from lorakeet.kernels.pool import Field
from lorakeet.kernels.step import PAGE_TOKENS, Guesses, StepBuffers
from lorakeet.link.chunks import Chunk
from tests.kernels.test_parity import assert_close, columns, floats, interleaved, make_pool, rounded

ROWS = 3
ADAPTED_ROW = 2
LENGTH = 100
MAX_TOKENS = 128
STATE_TABLE = [[3, -1], [0, -1], [2, -1], [1, -1], [1, -1]]  # Two rows are idle, so a step has room for more spans.
REPLAYED_TOKENS = 64


class Piece(NamedTuple):
    """One row's part of a step: certain tokens, then guesses that will prove right, then guesses that will not."""

    certain: int
    right: int = 0
    wrong: int = 0


# The step of three single tokens is padded, and the last starts in the middle of one of Triton's chunks.
WITHOUT_GUESSES = [
    {0: Piece(37), 2: Piece(1)},
    {1: Piece(2), 0: Piece(17), 2: Piece(50)},
    {0: Piece(1), 1: Piece(1), 2: Piece(1)},
    {1: Piece(1)},
    {2: Piece(3), 1: Piece(33)},
]
WITH_GUESSES = [
    {0: Piece(20, right=2, wrong=1), 2: Piece(1, right=3)},
    {1: Piece(1, wrong=3), 0: Piece(18, right=1, wrong=1), 2: Piece(1, right=1, wrong=2)},
    {0: Piece(1), 1: Piece(1), 2: Piece(1)},
    {0: Piece(1, wrong=3), 2: Piece(2, right=2)},
    {2: Piece(0, right=1, wrong=1), 0: Piece(2)},
    {2: Piece(17)},
]
# The first step has no prompt, which must not decide what its replays can do. Padding's spans name row 0.
FOR_ONE_CAPTURE = [
    {0: Piece(1, right=1), 1: Piece(2)},
    {1: Piece(17, wrong=2), 2: Piece(19, right=1, wrong=1), 0: Piece(23, right=1)},
    {2: Piece(1), 1: Piece(3, right=3)},
    {0: Piece(15, wrong=1), 2: Piece(1), 1: Piece(16)},
    {2: Piece(1), 0: Piece(1), 1: Piece(1)},
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


def run_at_own_shape(kernels, operation, buffers, chunks, guesses, x):
    step = buffers.prepare(chunks, kernels.step_shape(len(x), len(chunks), 1, 1, MAX_TOKENS), guesses)
    return operation(with_padding(kernels, x, step), step)


class Replayer:
    """Runs every step at one shape. It captures the first, and replays that for the others."""

    def __init__(self):
        self._x = None
        self._replay = None

    def __call__(self, kernels, operation, buffers, chunks, guesses, x):
        shape = kernels.step_shape(REPLAYED_TOKENS, ROWS, 1, 1, MAX_TOKENS)
        assert shape.replayable
        step = buffers.prepare(chunks, shape, guesses)
        if self._replay is None:
            self._x = with_padding(kernels, x, step)
            y = operation(self._x, step)
            self._replay = kernels.capture(lambda: operation(self._x, step))
        else:
            self._x.copy_(with_padding(kernels, x, step))
            y = self._replay()
        assert not y[len(x) :].any()
        return y


def with_padding(kernels, x, step):
    return columns(kernels, functional.pad(x, (0, 0, 0, step.shape.tokens - len(x)), value=math.nan))


def run_in_pieces(kernels, pool, schedule, values, operation, run_step, table=STATE_TABLE):
    """Feeds `values` [ROWS, LENGTH, width] to operation(x, step). Returns each row's outputs but the wrong guesses'.

    A wrong guess is NaN, so it must leave no trace in any later token, or in another row.
    """
    page_table = torch.tensor(table, dtype=torch.int32, device=kernels.device)
    buffers = StepBuffers(pool, page_table, MAX_TOKENS, [])
    outputs = [torch.empty(0, dtype=kernels.activation_dtype)] * ROWS
    accepted = [0] * ROWS
    for pieces in schedule:
        chunks = []
        guesses = []
        inputs = []
        for row, piece in pieces.items():
            start = len(outputs[row])
            chunks.append(Chunk(1 if row == ADAPTED_ROW else 0, row, start, sum(piece), 0, 0))
            guesses.append(Guesses(accepted=accepted[row], drafted=piece.right + piece.wrong))
            true_inputs = values[row, start : start + piece.certain + piece.right]
            inputs.append(functional.pad(true_inputs, (0, 0, 0, piece.wrong), value=math.nan))
            accepted[row] = piece.right

        x = torch.cat(inputs)
        y = run_step(kernels, operation, buffers, chunks, guesses, x)[: len(x)].cpu()
        for (row, piece), own in zip(pieces.items(), y.split([chunk.count for chunk in chunks]), strict=True):
            outputs[row] = torch.cat([outputs[row], own[: piece.certain + piece.right]])
    return outputs


class ConvolutionCase:
    def __init__(self, kernels, channels, conv_width):
        self.kernels = kernels
        self.values = rounded(kernels, ROWS, LENGTH, channels)
        self.weight, self.change = rounded(kernels, 2, conv_width, channels)

    def run(self, schedule, draft_tokens, run_step=run_at_own_shape):
        kernels = self.kernels
        conv_width, channels = self.weight.shape
        pool = make_pool(kernels, {1: {3: {Field.DENSE: self.change}}})
        layer = Convolution(floats(kernels, self.weight), None, 3)
        state = interleaved(kernels, 4, (conv_width - 1 + draft_tokens, channels), kernels.activation_dtype)

        def operation(x, step):
            return kernels.causal_conv(x, state, layer, step)

        return run_in_pieces(kernels, pool, schedule, self.values, operation, run_step)

    def expected(self, row):
        weight = self.weight + self.change if row == ADAPTED_ROW else self.weight
        conv_width, channels = weight.shape
        mixed = functional.conv1d(self.values[row].T, weight.T[:, None], padding=conv_width - 1, groups=channels)
        return functional.silu(mixed.T)


class ShortConvolutionCase:
    def __init__(self, kernels, channels, conv_width):
        self.kernels = kernels
        self.values = rounded(kernels, ROWS, LENGTH, 3 * channels)
        self.weight, self.change = rounded(kernels, 2, conv_width, channels)

    def run(self, schedule, draft_tokens, run_step):
        kernels = self.kernels
        conv_width, channels = self.weight.shape
        pool = make_pool(kernels, {1: {3: {Field.DENSE: self.change}}})
        layer = Convolution(floats(kernels, self.weight), None, 3)
        pages = ROWS * math.ceil(LENGTH / PAGE_TOKENS)
        state = interleaved(kernels, pages, (conv_width - 1 + draft_tokens, channels), kernels.activation_dtype)

        def operation(x, step):
            return kernels.short_conv(x, state, layer, step)

        table = torch.randperm(pages).view(ROWS, -1).tolist()
        return run_in_pieces(kernels, pool, schedule, self.values, operation, run_step, table)

    def expected(self, row):
        weight = self.weight + self.change if row == ADAPTED_ROW else self.weight
        conv_width, channels = weight.shape
        b, c, x = self.values[row].T.chunk(3)
        mixed = functional.conv1d(b * x, weight.T[:, None], padding=conv_width - 1, groups=channels)
        return (c * mixed[:, :LENGTH]).T


class DeltaCase:
    def __init__(self, kernels, key_heads, value_heads, key_dim, value_dim):
        self.kernels = kernels
        self.sizes = {"key_heads": key_heads, "value_heads": value_heads, "key_dim": key_dim, "value_dim": value_dim}
        self.widths = [key_heads * key_dim] * 2 + [value_heads * value_dim] + [value_heads] * 2
        self.values = rounded(kernels, ROWS, LENGTH, sum(self.widths))
        self.decay_log = torch.linspace(-5, 1, value_heads).double()  # from a long memory to a short one
        self.step_bias, self.decay_change, self.bias_change = rounded(kernels, 3, value_heads)

    def run(self, schedule, draft_tokens, run_step=run_at_own_shape):
        kernels = self.kernels
        changes = {1: {Field.DENSE: self.decay_change[None]}, 4: {Field.DENSE: self.bias_change[None]}}
        rule = DeltaRule(
            **self.sizes,
            decay_log=floats(kernels, self.decay_log),
            decay_module=1,
            step_bias=floats(kernels, self.step_bias),
            step_bias_module=4,
            draft_tokens=draft_tokens,
        )
        state = interleaved(kernels, 4, kernels.delta_state_shape(rule), torch.float32)

        def operation(x, step):
            qkv, gates = x.tensor_split([sum(self.widths[:3])], dim=1)
            return kernels.delta_rule(qkv, gates, state, rule, step)

        outputs = run_in_pieces(kernels, make_pool(kernels, {1: changes}), schedule, self.values, operation, run_step)
        assert state[1].isnan().all()  # No row has this state.
        return outputs

    def expected(self, row):
        """Writes the rule as S = decay * (I - beta k k^T) S + beta k v^T, one head at a time."""
        key_heads, value_heads, key_dim, value_dim = self.sizes.values()
        q, k, v, b, a = self.values[row].split(self.widths, dim=1)
        q = unit_heads(q, key_dim) / math.sqrt(key_dim)
        k = unit_heads(k, key_dim)
        v = v.unflatten(1, (value_heads, value_dim))
        decay_log = self.decay_log + self.decay_change if row == ADAPTED_ROW else self.decay_log
        step_bias = self.step_bias + self.bias_change if row == ADAPTED_ROW else self.step_bias
        decays = (1 + torch.exp(a + step_bias)) ** -decay_log.exp()

        outputs = torch.empty_like(v)
        for head in range(value_heads):
            key_head = head * key_heads // value_heads
            matrix = torch.zeros(key_dim, value_dim, dtype=torch.float64)
            for token in range(LENGTH):
                key = k[token, key_head]
                beta = b[token, head].sigmoid()
                erase = torch.eye(key_dim) - beta * key.outer(key)
                matrix = decays[token, head] * erase @ matrix + beta * key.outer(v[token, head])
                outputs[token, head] = q[token, key_head] @ matrix
        return outputs.flatten(1)


def unit_heads(x, dim):
    heads = x.unflatten(1, (-1, dim))
    return heads / (heads.square().sum(2, keepdim=True) + 1e-6).sqrt()


def assert_rows_match(case, outputs, rows=range(ROWS)):
    for row in rows:
        assert_close(case.kernels, outputs[row], case.expected(row)[: len(outputs[row])])


@pytest.mark.parametrize(
    ("channels", "conv_width", "schedule", "draft_tokens"), [(104, 3, WITHOUT_GUESSES, 0), (600, 4, WITH_GUESSES, 3)]
)
def test_causal_convolution(kernels, channels, conv_width, schedule, draft_tokens):
    case = ConvolutionCase(kernels, channels, conv_width)
    assert_rows_match(case, case.run(schedule, draft_tokens))


@pytest.mark.parametrize(
    ("sizes", "schedule", "draft_tokens"), [((1, 2, 40, 24), WITHOUT_GUESSES, 0), ((2, 4, 24, 40), WITH_GUESSES, 3)]
)
def test_delta_rule(kernels, sizes, schedule, draft_tokens):
    case = DeltaCase(kernels, *sizes)
    assert_rows_match(case, case.run(schedule, draft_tokens))


@pytest.fixture
def _new_memory_holds_nan(monkeypatch):
    """A GPU's allocator hands out memory with whatever it last held."""
    new_empty = torch.Tensor.new_empty

    def new_with_nan(like, *size, **options):
        tensor = new_empty(like, *size, **options)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_with_nan)


@pytest.mark.usefixtures("_new_memory_holds_nan")
@pytest.mark.parametrize("kernels", ["triton-float16", "triton-bfloat16"], indirect=True)
@pytest.mark.parametrize(
    ("make_case", "sizes"), [(ConvolutionCase, (104, 3)), (ShortConvolutionCase, (104, 3)), (DeltaCase, (1, 2, 24, 16))]
)
def test_one_capture_serves_any_mix_of_rows(kernels, monkeypatch, make_case, sizes):
    # Two lanes for each of the two heads, so that a lane takes several spans.
    monkeypatch.setattr(triton_rule, "CHUNKED_PROGRAMS", 4)
    monkeypatch.setattr(triton_rule, "RECURRENT_PROGRAMS", 4)
    case = make_case(kernels, *sizes)
    assert_rows_match(case, case.run(FOR_ONE_CAPTURE, draft_tokens=3, run_step=Replayer()))


def test_delta_rule_with_repeated_keys_and_extreme_gates(kernels):
    """Equal keys make the chunked form's triangle as far from the identity as it can be."""
    case = DeltaCase(kernels, key_heads=1, value_heads=1, key_dim=128, value_dim=128)
    _, k, _, b, a = case.values[0].split(case.widths, dim=1)
    k[:] = k[0].clone()
    k[40] = 0
    b[:] = 12
    b[50] = -60
    a[:] = -9
    a[3] = 600
    case.decay_log[:] = 3
    assert_rows_match(case, case.run([{0: Piece(60)}, {0: Piece(2)}], draft_tokens=0), rows=[0])


def test_a_row_of_nan_leaves_the_delta_rule_of_its_neighbours_alone(kernels):
    case = DeltaCase(kernels, key_heads=1, value_heads=1, key_dim=16, value_dim=16)
    case.values[1] = math.nan
    outputs = case.run([{0: Piece(17), 1: Piece(5), 2: Piece(18)}], draft_tokens=0)
    assert outputs[1].isnan().all()
    assert_rows_match(case, outputs, rows=[0, 2])
