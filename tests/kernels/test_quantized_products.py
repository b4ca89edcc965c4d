"""The ways in which the Triton product takes a quantized matrix: whole, in a split sum, and widened beforehand."""

import pytest
import torch

from lorakeet.kernels.gpu import quantized
from lorakeet.kernels.gpu.tuning import Tuning
from lorakeet.kernels.interface import Slices
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.kernels.step import make_segments

pytestmark = pytest.mark.parametrize("kernels", ["triton-float16", "triton-bfloat16"], indirect=True)

CODES = [Code.FP8, Code.INT8, Code.INT4, Code.TABLE4]
OUTPUTS = 131


def random_matrix(code, inputs, group):
    """Returns a matrix that has every value of its code, and its weights in float64."""
    top = -code.lowest
    values = torch.randint(-top, top, (OUTPUTS, inputs), dtype=torch.int8)
    table = None
    if code is Code.FP8:
        values[values & 127 == 127] = 0  # NaN
        numbers = values.view(torch.float8_e4m3fn).double()
    elif code is Code.TABLE4:
        table = (torch.randperm(16) - top) * 0.75
        values += top
        numbers = table.double()[values.long()]
    else:
        numbers = values.double()
    groups = torch.arange(inputs) // group
    scales = torch.rand(OUTPUTS, int(groups[-1]) + 1) / numbers.abs().max().float()
    zeros = torch.randint(-top, top, scales.shape).float() * (code is Code.INT4)
    return Quantized(code, values, scales, groups, zeros, table), (numbers - zeros[:, groups]) * scales[:, groups]


def check_product(kernels, monkeypatch, code, tokens, inputs, group):
    """Returns the names of the kernels that were launched."""
    torch.manual_seed(0)
    matrix, weights = random_matrix(code, inputs, group)
    x = torch.randn(tokens, inputs).to(kernels.dtype)
    bias = torch.randn(OUTPUTS).to(kernels.dtype)
    launched = []
    launch = kernels.launch

    def note_launch(kernel, grid, **arguments):
        launched.append(kernel.__name__)
        launch(kernel, grid, **arguments)

    monkeypatch.setattr(kernels, "launch", note_launch)
    segments = make_segments(PagedPool.empty(), [0] * tokens, rank=0)
    y = kernels.linear(x.to(kernels.device), kernels.pack(matrix, bias), Slices(0, (OUTPUTS,)), segments)
    expected = x.double() @ weights.T + bias.double()
    assert (y.cpu() - expected).abs().max() < torch.finfo(kernels.dtype).eps * expected.abs().max()
    return launched


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize(("tokens", "inputs", "group"), [(1, 1664, 128), (70, 600, 600), (17, 328, 32)])
def test_a_long_sum_is_split(kernels, monkeypatch, code, tokens, inputs, group):
    assert check_product(kernels, monkeypatch, code, tokens, inputs, group) == ["product", "add_parts"]


@pytest.mark.parametrize("code", CODES)
def test_a_long_prompt_has_the_matrix_widened_once(kernels, monkeypatch, code):
    assert check_product(kernels, monkeypatch, code, quantized.MOST_FUSED_TOKENS + 1, 200, 48) == ["widen"]


@pytest.mark.parametrize("sizes", quantized.CANDIDATES)
def test_every_candidate_gives_the_product(kernels, monkeypatch, sizes):
    kernels.tuning = Tuning(quantized=sizes)
    assert "product" in check_product(kernels, monkeypatch, Code.INT4, tokens=3, inputs=1024, group=128)
