"""The first version of GPTQ's format, which stores each zero point less one."""

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.schemes.gptq import Gptq
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.modules import Kind, Module
from tests.support import quantize


@pytest.mark.parametrize(
    ("bits", "word", "points"),
    [
        (2, 0x55555553, [0] + [2] * 15),
        (4, 0x4444443F, [0] + [5] * 7),
        (4, 0xEEEEEEEF, [0] * 8),
        (4, 0xEEEEEEEE, [15] * 8),
        (8, 0xFF7F7EFF, [0, 128, 128, 0]),
    ],
)
def test_a_zero_borrows_from_its_neighbour(bits, word, points):
    outputs = len(points)
    tensors = {
        "qweight": torch.zeros(1, outputs, dtype=torch.int32),
        "scales": torch.ones(1, outputs),
        "qzeros": torch.tensor([[word]]).int(),
    }
    matrix = Gptq(bits=bits).join(tensors, Module("module", Kind.LINEAR, inputs=1, outputs=outputs))
    assert (-matrix.widen()).flatten().tolist() == points


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_every_zero_point_is_read_back(tied, tmp_path, bits, version):
    folder, oracle = quantize.gptq(tied, tmp_path, bits=bits, version=version, any_zeros=True)
    spec = ModelSpec.from_pretrained(folder)
    checkpoint = Checkpoint(spec)
    expected = load_file(oracle / "model.safetensors")
    for module in spec.architecture.modules.values():
        if "proj" in module.name:
            torch.testing.assert_close(checkpoint.weight(module), expected[f"{module.name}.weight"])
