"""GGUF's block types stay quantized, and stand for exactly the weights that the gguf package reads."""

import io

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lorakeet.loading.gguf_file import blocks
from lorakeet.loading.gguf_file.conversions import Conversion
from tests.support.gguf_files import HALVES, random_blocks

SHAPE = (37, 768)


def read(kind, data):
    return blocks.read_blocks(io.BytesIO(data.tobytes()), Type[kind], SHAPE)


def with_any_finite_halves(kind, data):
    """Of either sign, from 0 and the subnormal numbers to the largest."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    each_block = data.reshape(-1, block_bytes)
    finite = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = finite[np.isfinite(finite)]
    for offset in HALVES[kind]:
        halves = np.random.default_rng(offset).choice(finite, (len(each_block), 1))
        halves[0] = 0
        each_block[:, offset : offset + 2] = halves.view(np.uint8)
    return each_block.reshape(data.shape)


def test_every_block_type_has_a_fixture():
    assert {stored_type.name for stored_type in blocks.BLOCK_TYPES} == HALVES.keys()


@pytest.mark.parametrize("kind", HALVES)
def test_blocks_widen_to_the_bits_of_the_gguf_package(kind, monkeypatch):
    monkeypatch.setattr(blocks, "VALUES_AT_ONCE", 5 * SHAPE[1])  # The last step has fewer rows.
    data = with_any_finite_halves(kind, random_blocks(kind, SHAPE, seed=0))
    matrix = read(kind, data)
    expected = torch.from_numpy(gguf.dequantize(data, Type[kind]))
    assert matrix.widen().view(torch.int32).equal(expected.view(torch.int32))

    lowest = 0 if matrix.table is not None else matrix.code.lowest
    assert matrix.values.dtype == torch.int8
    assert lowest <= int(matrix.values.min()) <= int(matrix.values.max()) < lowest + 2**matrix.code.bits
    assert (matrix.minimums is not None) == blocks.BLOCK_TYPES[Type[kind]].has_minimums


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_the_factors_of_a_super_block_are_bytes_times_its_units(kind):
    matrix = read(kind, random_blocks(kind, SHAPE, seed=1))
    pairs = [(matrix.scales, matrix.scale_units)]
    if matrix.minimums is not None:
        pairs.append((matrix.minimums, matrix.minimum_units))
    for factors, units in pairs:
        assert (units.dtype, units.shape) == (torch.float16, (SHAPE[0], SHAPE[1] // gguf.QK_K))
        ratios = factors.view(*units.shape, -1) / units[..., None].float()
        assert ratios.equal(ratios.to(torch.int8).float())


@pytest.mark.parametrize("kind", ["Q4_1", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("run", [64, 8])
def test_moved_columns_keep_their_weights_and_lose_their_units(kind, run):
    matrix = read(kind, random_blocks(kind, SHAPE, seed=2))
    columns = torch.arange(SHAPE[1]).view(2, -1, run).transpose(0, 1).flatten()
    moved = Conversion(columns=columns).undo_quantized(matrix)
    assert moved.widen().equal(matrix.widen()[:, columns])
    assert (moved.scale_units, moved.minimum_units) == (None, None)
    assert moved.groups.equal(matrix.groups) == (run == 64)


def test_a_file_that_has_shrunk_is_refused():
    with pytest.raises(ValueError, match="ends inside a tensor"):
        read("Q4_K", random_blocks("Q4_K", SHAPE, seed=3)[:-1])
