"""Routed experts on every back end, against float64 arithmetic."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from lorakeet.kernels.interface import Unpacked
from lorakeet.kernels.mixture import Clamp, Mixture, Routing
from lorakeet.kernels.pool import LINE, Field, PagedPool, lines
from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.kernels.step import make_segments
from tests.kernels.test_parity import activations, columns, floats, rounded

HIDDEN = 72
INNER = 40
SHAPES = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
PAGE_LINES = 2


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


def four_bits(outputs, inputs, expert):
    """Only some experts have zero points, and only some have their columns out of order."""
    groups = torch.arange(inputs) // 8
    scales = (0.02 + 0.02 * torch.rand(outputs, inputs // 8)).half().float()
    return Quantized(
        Code.INT4,
        values=torch.randint(-8, 8, (outputs, inputs), dtype=torch.int8),
        scales=scales,
        groups=groups[torch.randperm(inputs)] if expert % 2 else groups,
        zeros=torch.randint(-2, 2, scales.shape).float() if expert else None,
    )


class Flat:
    """One adapter's lines. Vectors that are placed twice are stored once."""

    def __init__(self, dtype):
        self.lines = torch.zeros(1, LINE, dtype=dtype)
        self._addresses = {}

    def place(self, vectors):
        if id(vectors) not in self._addresses:
            self._addresses[id(vectors)] = self._append(vectors.to(self.lines.dtype))
        return self._addresses[id(vectors)]

    def place_table(self, table):
        return self._append(torch.from_numpy(table).view(1, -1).view(self.lines.dtype))

    def _append(self, vectors):
        address = len(self.lines)
        width = vectors.shape[1]
        padded = functional.pad(vectors, (0, lines(width) * LINE - width))
        self.lines = torch.cat([self.lines, padded.view(-1, LINE)])
        return address


class Layer:
    """Slot 1 adapts every expert and shares a factor, slot 2 adapts only the odd ones, and slot 3 adapts none."""

    def __init__(self, kernels, own_experts, routing, *, all_experts, clamp=None, quantized=False):
        self.kernels = kernels
        self.own_experts = own_experts
        self.routing = routing
        self.clamp = clamp
        self.choice_bias = 0.3 * torch.randn(all_experts).double() if routing.by_sigmoid else None
        self.stored = {}
        self.terms = {}
        for name, (outputs, inputs) in SHAPES.items():
            shared_a = rounded(kernels, 3, inputs, scale=inputs**-0.5)
            for expert in own_experts:
                matrix = rounded(kernels, outputs, inputs, scale=inputs**-0.5).to(kernels.dtype)
                bias = rounded(kernels, outputs, scale=0.3).to(kernels.dtype) if clamp else None
                self.stored[name, expert] = Unpacked(four_bits(outputs, inputs, expert) if quantized else matrix, bias)
                self.terms[1, name, expert] = self._low_rank(3, outputs, inputs) | {Field.A: shared_a}
                if expert % 2:
                    vectors = {field: rounded(kernels, 1, outputs, scale=0.3) for field in (Field.GAIN, Field.SHIFT)}
                    self.terms[2, name, expert] = self._low_rank(16 + expert, outputs, inputs) | vectors

    def _low_rank(self, rank, outputs, inputs):
        a = rounded(self.kernels, rank, inputs, scale=inputs**-0.5)
        return {Field.A: a, Field.B: rounded(self.kernels, rank, outputs, scale=0.5 * rank**-0.5)}

    def run(self, x, logits, slots):
        kernels = self.kernels
        stacks = {
            name: kernels.pack_stack((self.stored[name, expert] for expert in self.own_experts), module)
            for module, name in enumerate(SHAPES)
        }
        choice_bias = None if self.choice_bias is None else floats(kernels, self.choice_bias)
        mixture = Mixture(
            routing=self.routing,
            choice_bias=choice_bias,
            first_expert=self.own_experts.start,
            clamp=self.clamp,
            **stacks,
        )
        segments = make_segments(self._pool(), slots, rank=32)
        return kernels.mix_experts(columns(kernels, x), activations(kernels, logits), mixture, segments)

    def _pool(self):
        """Each adapter's pages lie in reverse, after one that holds NaN."""
        directory = torch.zeros(4, len(SHAPES), len(Field), dtype=torch.int32)
        pages = [torch.full((PAGE_LINES, LINE), math.nan, dtype=self.kernels.dtype)]
        page_table = torch.zeros(4, 4096, dtype=torch.int32)
        for slot in (1, 2):
            flat = Flat(self.kernels.dtype)
            for module, name in enumerate(SHAPES):
                table = np.zeros((len(self.own_experts), len(Field)), np.int32)
                for entry, expert in zip(table, self.own_experts, strict=True):
                    for field, vectors in self.terms.get((slot, name, expert), {}).items():
                        entry[field] = flat.place(vectors)
                        entry[Field.RANK] = max(entry[Field.RANK], len(vectors))
                    entry.view(np.float32)[Field.SCALE] = scale_of(expert)
                directory[slot, module, Field.EXPERTS] = flat.place_table(table)
            for index, page in reversed(list(enumerate(flat.lines.split(PAGE_LINES)))):
                page_table[slot, index] = len(pages)
                pages.append(torch.cat([page, pages[0]])[:PAGE_LINES])
        return PagedPool(*(tensor.to(self.kernels.device) for tensor in (torch.stack(pages), page_table, directory)))

    def expected(self, x, logits, slots):
        routing = self.routing
        scores = logits.sigmoid() if routing.by_sigmoid else logits.softmax(1)
        chosen = (scores if self.choice_bias is None else scores + self.choice_bias).topk(routing.chosen).indices
        y = torch.zeros_like(x)
        for token, experts in enumerate(chosen.tolist()):
            total = scores[token, experts].sum() + routing.eps if routing.normalises else 1
            for expert in set(experts) & set(self.own_experts):
                weight = routing.scale * scores[token, expert] / total
                y[token] += weight * self._expert(x[token], slots[token], expert)
        return y

    def _expert(self, x, slot, expert):
        gate, up = (self._product(x, slot, name, expert) for name in ("gate", "up"))
        inner = gate * gate.sigmoid() * up
        if self.clamp:
            gate = gate.clamp(max=self.clamp.limit)
            inner = (up.clamp(-self.clamp.limit, self.clamp.limit) + 1) * gate * (self.clamp.sharpness * gate).sigmoid()
        return self._product(inner, slot, "down", expert)

    def _product(self, x, slot, name, expert):
        matrix, bias = self.stored[name, expert]
        y = (matrix if isinstance(matrix, torch.Tensor) else matrix.widen()).double() @ x
        if bias is not None:
            y += bias
        terms = self.terms.get((slot, name, expert), {})
        if terms:
            y += scale_of(expert) * (x @ terms[Field.A].T @ terms[Field.B])
        if Field.GAIN in terms:
            y = y * (1 + terms[Field.GAIN][0]) + terms[Field.SHIFT][0]
        return y


def scale_of(expert):
    return 1 + expert / 16


def distinct_logits(tokens, experts):
    """They are exact in every type, and far from any tie."""
    return torch.rand(tokens, experts).argsort(1).double() / 4 - 1


def assert_close(kernels, actual, expected):
    """Three products round, and some builds round their inputs to bfloat16."""
    tolerance = max(2e-5, 4 * torch.finfo(kernels.dtype).eps) * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=0)


SIGMOID = Routing(chosen=3, by_sigmoid=True, eps=0.1, scale=1.5)
CASES = {
    "clamped": (range(3), 3, Routing(chosen=2), {"clamp": Clamp(0.8, 1.702)}, [0, 1, 1, 2, 3, 1]),
    "some of the experts": (range(3, 5), 9, SIGMOID, {}, [2, 0, 1, 3, 2, 2, 1]),
    "crowded, in four bits": (
        range(2),
        2,
        Routing(chosen=1, normalises=False),
        {"quantized": True},
        [1] * 150 + [2, 0] * 3,
    ),
}


@pytest.mark.parametrize(("own", "experts", "routing", "options", "slots"), CASES.values(), ids=CASES)
def test_mixture(kernels, own, experts, routing, options, slots):
    layer = Layer(kernels, own, routing, all_experts=experts, **options)
    x = rounded(kernels, len(slots), HIDDEN)
    logits = distinct_logits(len(slots), experts)
    assert_close(kernels, layer.run(x, logits, slots), layer.expected(x, logits, slots))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_native_experts_side_by_side_give_the_bits_of_those_in_turn(native_kernels, dtype):
    from lorakeet.kernels.cpu import calls

    kernels = native_kernels(calls.usable_builds()[-1], dtype)
    layer = Layer(kernels, range(16), Routing(chosen=2), all_experts=16)
    slots = [0, 1, 2, 3] * 300
    x = rounded(kernels, len(slots), HIDDEN)
    logits = distinct_logits(len(slots), 16)
    together = layer.run(x, logits, slots)
    assert_close(kernels, together, layer.expected(x, logits, slots))
    for token in range(4):
        alone = slice(token, token + 1)
        assert layer.run(x[alone], logits[alone], slots[alone]).equal(together[alone])


def test_an_expert_that_no_token_chose_is_never_read(kernels):
    layer = Layer(kernels, range(2), Routing(chosen=1), all_experts=2)
    x = rounded(kernels, 1, HIDDEN)
    logits = torch.tensor([[1.0, 0]]).double()
    expected = layer.expected(x, logits, [0])
    for name in SHAPES:
        layer.stored[name, 1] = Unpacked(torch.full_like(layer.stored[name, 1].matrix, math.nan), None)
    assert_close(kernels, layer.run(x, logits, [0]), expected)


def test_a_token_of_nan_harms_no_other(kernels):
    layer = Layer(kernels, range(2), replace(SIGMOID, chosen=2), all_experts=2)
    x = rounded(kernels, 2, HIDDEN)
    logits = distinct_logits(2, 2)
    expected = layer.expected(x, logits, [0, 0])
    x[0] = logits[0] = math.nan
    assert_close(kernels, layer.run(x, logits, [0, 0])[1:], expected[1:])
