"""The native kernels' products of 16-bit pairs, against float64 arithmetic and against torch's bfloat16."""

import math

import pytest
import torch

from lorakeet.kernels.cpu.pairs import DTYPE_OF_BUILD, PairWeight
from tests.kernels.test_integer_products import product, relative_error


@pytest.fixture(params=list(DTYPE_OF_BUILD))
def pairing(request, native_kernels):
    torch.manual_seed(0)
    return native_kernels(request.param, torch.bfloat16)


@pytest.mark.parametrize("inputs", [1, 255, 577])
def test_the_error_is_less_than_that_of_bfloat16(pairing, inputs):
    matrix = torch.randn(83, inputs).bfloat16()
    matrix[::7, 0] *= 100
    x = torch.randn(11, inputs)
    x[::2, -1] *= 1000
    weight = pairing.pack(matrix)
    assert isinstance(weight, PairWeight)
    expected = x.double() @ matrix.double().T
    in_bfloat16 = (x.bfloat16() @ matrix.T).double()
    assert relative_error(product(pairing, x, weight), expected) < relative_error(in_bfloat16, expected)


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e25])
def test_parallel_rows_overflow_no_sum(pairing, size):
    """A dot product is largest where the two sides point the same way."""
    matrix = torch.stack([torch.ones(600), -torch.ones(600), torch.eye(600)[5], torch.randn(600)]).bfloat16()
    x = (matrix * size).double()
    y = product(pairing, x, pairing.pack(matrix))
    torch.testing.assert_close(y.diag(), (x @ matrix.double().T).diag(), rtol=3e-4, atol=0)


def test_a_token_has_the_same_bits_in_any_batch(pairing):
    weight = pairing.pack(torch.randn(150, 601))
    x = torch.randn(50, 601)
    together = product(pairing, x, weight)
    for size in (1, 2, 3, 7):
        assert torch.cat([product(pairing, piece, weight) for piece in x[:14].split(size)]).equal(together[:14])


def test_only_a_table_can_be_looked_up(native_kernels):
    kernels = native_kernels("avx2", torch.bfloat16)
    with pytest.raises(TypeError, match="pack_table"):
        kernels.lookup(kernels.pack(torch.randn(4, 8)), torch.tensor([0]))


def test_what_is_not_finite_spoils_only_its_own_outputs(pairing):
    matrix = torch.randn(20, 300)
    matrix[3, 280] = math.nan
    matrix[4] = 0
    x = torch.randn(4, 300)
    x[0, 7] = math.nan
    x[1, 299] = math.inf
    x[2] = 0
    y = product(pairing, x, pairing.pack(matrix))
    expected = x @ matrix.T
    assert y.isfinite().equal(expected.isfinite())
    assert (y[2:][expected[2:] == 0] == 0).all()
