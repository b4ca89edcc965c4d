"""Each family with every awkward option on, against transformers. tests/server/test_families.py serves them."""

import pytest

from tests.support import families
from tests.support.local import assert_serves


@pytest.mark.parametrize("kernels", ["native", "reference", "triton"])
@pytest.mark.parametrize("name", families.TEXT_FAMILIES)
def test_each_back_end(tmp_path, name, kernels):
    base = families.save(name, tmp_path / "base")
    assert_serves(base, base, tmp_path, families.targets(name), kernels=kernels)


@pytest.mark.parametrize("name", families.WRAPPERS)
def test_the_text_half_of_a_multimodal_checkpoint(tmp_path, name):
    base = families.save(name, tmp_path / "base")
    assert_serves(base, base, tmp_path, families.targets(name))
