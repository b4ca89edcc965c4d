import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.cpu.memory import Workspace
from tests.kernels.test_parity import draw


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
