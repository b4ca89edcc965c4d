import pytest
import torch

from tests.support.pretend_gpu.install import pretend_gpu


@pytest.fixture(autouse=True, scope="session")
def _without_a_real_gpu():
    if torch.cuda.is_available():
        pytest.skip("the pretend GPU needs Triton's interpreter, which a real GPU turns off")


@pytest.fixture
def gpu():
    with pretend_gpu() as installed:
        yield installed
