"""The native kernels' integer products, against float64 arithmetic on the exactly widened weights."""

import math

import gguf
import pytest
import torch

from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.cpu.blocks import BlockWeight
from lorakeet.kernels.cpu.calls import BUILDS
from lorakeet.kernels.interface import Slices
from lorakeet.kernels.pool import Field, PagedPool
from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.kernels.step import make_segments
from lorakeet.loading.gguf_file.blocks import BLOCK_TYPES
from lorakeet.loading.nf4 import round_to_nf4
from tests.kernels.test_parity import columns, exact_inputs, make_pool, rounded

OUTPUTS = 75
TABLE = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]

# The code, the columns in a group and in all, and what the matrix has besides scales.
FORMS = {
    "Q4_0": (Code.INT4, 32, 576, ""),
    "Q5_1": (Code.INT5, 32, 288, "minimums"),
    "Q8_0": (Code.INT8, 32, 576, ""),
    "Q2_K": (Code.INT4, 16, 512, "minimums units"),
    "Q4_K": (Code.INT4, 32, 768, "minimums units"),
    "Q6_K": (Code.INT6, 16, 512, "units"),
    "IQ4_XS": (Code.TABLE4, 32, 512, "units"),
    "AWQ": (Code.INT4, 128, 640, "zeros"),
    "GPTQ in activation order": (Code.INT4, 64, 320, "zeros shuffled"),
    "one scale for a ragged row": (Code.INT8, 333, 333, "zeros"),
    "groups of 96": (Code.INT8, 96, 400, ""),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BUILDS)
def rounding(request, native_kernels):
    return native_kernels(request.param, torch.bfloat16)


def random_matrix(form, outputs=OUTPUTS):
    code, group, inputs, extras = FORMS[form]
    fields = {"groups": torch.arange(inputs) // group}
    if "shuffled" in extras:
        fields["groups"] = fields["groups"][torch.randperm(inputs)]
    shape = (outputs, math.ceil(inputs / group))
    for name in ("scale", "minimum") if "minimums" in extras else ("scale",):
        fields[f"{name}s"] = torch.randn(shape).half().float()
        if "units" in extras:
            units = torch.randn(outputs, inputs // 256).half()
            units[0] = 0
            fields[f"{name}_units"] = units
            fields[f"{name}s"] = torch.randint(-128, 128, shape) * units.float().repeat_interleave(256 // group, 1)
    if "zeros" in extras:
        fields["zeros"] = torch.randint(code.lowest, -code.lowest, shape).float()

    values = torch.randint(code.lowest, -code.lowest, (outputs, inputs), dtype=torch.int8)
    values[1] = code.lowest  # These two rows have the largest sums.
    values[2] = -code.lowest - 1
    if code is Code.TABLE4:
        values -= code.lowest
        fields["table"] = torch.tensor(TABLE).float()
    return Quantized(code, values, **fields)


def product(kernels, x, weight, pool=None, slots=None):
    segments = make_segments(pool or PagedPool.empty(), slots or [0] * len(x), rank=4)
    return kernels.linear(columns(kernels, x), weight, Slices(0, (weight.outputs,)), segments).double()


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("form", FORMS)
def test_inputs_that_need_no_rounding_give_the_exact_product(rounding, form):
    matrix = random_matrix(form)
    wide = matrix.widen().double()
    bias = torch.randn(OUTPUTS) * wide.std().item()
    weight = rounding.pack(matrix, bias)
    assert isinstance(weight, BlockWeight)
    for tokens in (1, 12, 70):
        x = exact_inputs(tokens, weight.inputs, matrix.code)
        error = product(rounding, x, weight) - (x @ wide.T + bias)
        assert (error.abs() <= 1e-5 * (x.abs() @ wide.abs().T + bias.abs())).all()
    if "shuffled" not in FORMS[form][-1]:
        ids = torch.tensor([74, 0, 1, 2, 31, 32, 50])
        torch.testing.assert_close(rounding.lookup(weight, ids).double(), wide[ids], rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_token_has_the_same_bits_in_any_batch(rounding, form):
    weight = rounding.pack(random_matrix(form))
    x = torch.randn(70, weight.inputs)
    x[::3, 40] = 300  # Its block is refined.
    together = product(rounding, x, weight)
    for size in (1, 2, 5, 9):
        in_pieces = torch.cat([product(rounding, piece, weight) for piece in x[:20].split(size)])
        assert in_pieces.equal(together[:20])


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "Q8_0"])
def test_an_outlier_does_not_cost_its_neighbours_their_precision(rounding, form):
    matrix = random_matrix(form)
    wide = matrix.widen().double()
    x = torch.randn(6, wide.shape[1]).double()
    ordinary = x @ wide.T
    assert relative_error(product(rounding, x, rounding.pack(matrix)), ordinary) < 0.01

    x[:, 300] = 200  # One rounding would turn most of its block to zeros, and the error would be 10%.
    error = product(rounding, x, rounding.pack(matrix)) - x @ wide.T
    assert error.norm() < 0.01 * ordinary.norm()


def test_the_largest_weights_and_inputs_saturate_no_sum(rounding):
    matrix = random_matrix("Q8_0")
    matrix.scales.fill_(1)
    x = torch.rand(9, 576).double() + 2
    x[::2] *= -1
    y = product(rounding, x, rounding.pack(matrix))
    torch.testing.assert_close(y[:, 1:3], (x @ matrix.widen().double().T)[:, 1:3], rtol=2e-3, atol=0)


def test_a_token_that_is_not_finite_spoils_only_its_own_outputs(rounding):
    weight = rounding.pack(random_matrix("Q4_0"))
    x = torch.randn(5, weight.inputs)
    x[0, 7] = math.nan
    x[1, 500] = -math.inf
    x[2] = 0
    x[3] = 1e-42
    y = product(rounding, x, weight)
    assert not y[:2].isfinite().any()
    assert (y[2:4].abs() < 1e-25).all()
    assert y[4:].equal(product(rounding, x[4:], weight))


@pytest.mark.parametrize("slots", [[1], [1] * 20, list(range(1, 14))])
def test_adapters_read_the_unrounded_inputs(rounding, slots):
    matrix = random_matrix("Q4_0")
    matrix.scales.mul_(2**-8)
    weight = rounding.pack(matrix)
    factors = {slot: (rounded(rounding, 4, weight.inputs), rounded(rounding, 4, OUTPUTS)) for slot in set(slots)}
    pool = make_pool(
        rounding, {slot: {0: {Field.A: a, Field.B: b, Field.SCALE: 1.0}} for slot, (a, b) in factors.items()}
    )
    x = torch.randn(len(slots), weight.inputs).double()
    expected = torch.stack([row @ factors[slot][0].T @ factors[slot][1] for row, slot in zip(x, slots, strict=True)])
    assert relative_error(product(rounding, x, weight, pool, slots) - product(rounding, x, weight), expected) < 1e-5


def test_nf4_loses_no_more_to_its_table_of_bytes_than_rounding_to_bytes_must(rounding):
    matrix = round_to_nf4(torch.randn(OUTPUTS, 512), double_quantization=False)
    wide = matrix.widen().double()
    weight = rounding.pack(matrix)
    x = exact_inputs(8, 512, matrix.code)
    step = wide.unflatten(1, (-1, 64)).abs().amax(2).square().mean().sqrt() / 127
    assert (product(rounding, x, weight) - x @ wide.T).std() < 1.1 * step / math.sqrt(12) * x.norm(dim=1).mean()


@pytest.mark.parametrize("cut", [slice(256, 768), slice(0, 384), slice(48, 700)])
def test_any_cut_of_a_k_quant_keeps_its_weights(rounding, cut):
    matrix = random_matrix("Q4_K")[10:50, cut]
    weight = rounding.pack(matrix)
    x = 127 * torch.randn(3, weight.inputs).sign().double()
    assert relative_error(product(rounding, x, weight), x @ matrix.widen().double().T) < 1e-5


@pytest.mark.parametrize(
    ("form", "bits"), [("Q4_0", 4.5), ("Q5_1", 6), ("Q8_0", 8.5), ("Q4_K", 4.625), ("Q6_K", 6.5625), ("IQ4_XS", 4.3125)]
)
def test_a_matrix_is_about_as_small_as_in_its_file(form, bits):
    weight = NativeKernels(torch.bfloat16, 2).pack(random_matrix(form, outputs=64))
    factors = [each for each in (weight.scales, weight.minimums) if each is not None]
    tensors = [weight.data, *(each.data for each in factors), *(each.units for each in factors)]
    assert 8 * sum(tensor.nbytes for tensor in tensors if tensor is not None) == bits * 64 * weight.inputs
    assert 8 * BLOCK_TYPES[gguf.GGMLQuantizationType[form]].compact_bytes == bits


def test_float32_rounds_nothing():
    kernels = NativeKernels(torch.float32, 2)
    matrix = random_matrix("Q4_K")
    x = torch.randn(4, 768).double()
    assert relative_error(product(kernels, x, kernels.pack(matrix)), x @ matrix.widen().double().T) < 1e-5
