"""The Triton LoRA kernels, under every tuning and in the steps that graphs replay, against float64 arithmetic."""

import math
import random
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from lorakeet.kernels.gpu import lora
from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.gpu.tuning import Tuning
from lorakeet.kernels.interface import Slices
from lorakeet.kernels.pool import Field, PagedPool
from lorakeet.kernels.step import TILE_FIELDS, make_segments
from tests.kernels.test_parity import assert_close, columns, make_pool, rounded

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float16  # Triton's interpreter cannot multiply bfloat16.
BY_TOKEN = lora.TileSizes(few_tokens=32)
BY_TILE = lora.TileSizes(few_tokens=0)
LOW, HIGH, DENSE, ELSEWHERE = range(1, 5)  # the slots of a Layer's adapters


class Layer:
    """A fused layer, with one adapter of each kind that the kernels treat differently."""

    def __init__(self, inputs, widths, dtype=DTYPE):
        torch.manual_seed(0)
        random.seed(0)
        self.dtype = dtype
        self.inputs = inputs
        self.slices = Slices(1, widths)
        self.matrix = rounded(self, sum(widths), inputs, scale=inputs**-0.5)
        dense = {Field.DENSE: rounded(self, widths[-1], inputs, scale=inputs**-0.5)}
        last = len(widths)
        self.adapters = {
            LOW: {module: self._low_rank(5, width) for module, width in enumerate(widths, 1)},
            HIGH: {1: self._low_rank(70, widths[0])},  # It has more blocks of ranks than `shrink` has programs for.
            DENSE: {last: self._low_rank(16, widths[-1]) | dense | self._gain_and_shift(widths[-1])},
            ELSEWHERE: {0: self._low_rank(3, 8)},
        }

    def _low_rank(self, rank, width):
        a = rounded(self, rank, self.inputs, scale=self.inputs**-0.5)
        b = rounded(self, rank, width, scale=rank**-0.5)
        return {Field.A: a, Field.B: b, Field.SCALE: random.uniform(1, 2)}

    def _gain_and_shift(self, width):
        return {field: rounded(self, 1, width, scale=0.3) for field in (Field.GAIN, Field.SHIFT)}

    def random_inputs(self, tokens):
        return rounded(self, tokens, self.inputs)

    def expected(self, x, slots):
        outputs = x @ self.matrix.T
        for token, slot in enumerate(slots):
            for module, y in enumerate(outputs[token].split(self.slices.widths), 1):
                terms = self.adapters.get(slot, {}).get(module, {})
                if Field.A in terms:
                    y += terms[Field.SCALE] * (x[token] @ terms[Field.A].T @ terms[Field.B])
                if Field.DENSE in terms:
                    y += terms[Field.DENSE] @ x[token]
                if Field.GAIN in terms:
                    y.copy_(y * (1 + terms[Field.GAIN][0]) + terms[Field.SHIFT][0])
        return outputs

    def apply(self, kernels, x, slots, rank=70, dense=True, page_lines=4):
        weight = kernels.pack(self.matrix.to(self.dtype), None)
        segments = padded_segments(make_pool(kernels, self.adapters, page_lines), slots, rank, dense)
        return kernels.linear(columns(kernels, x), weight, self.slices, segments)


def padded_segments(pool, slots, rank, dense):
    """Returns segments with room for a tile for each token, as a graph's have."""
    segments = make_segments(pool, slots, rank, dense)
    tiles = segments.tiles.new_zeros(len(slots), TILE_FIELDS)
    tiles[: len(segments.tiles)] = segments.tiles
    return replace(segments, tiles=tiles)


def tuned(sizes, dtype=DTYPE):
    return TritonKernels(DEVICE, dtype, Tuning(lora=sizes))


@pytest.mark.parametrize("sizes", lora.CANDIDATES)
def test_every_candidate_is_right(sizes):
    layer = Layer(inputs=530, widths=(264, 24))
    slots = [HIGH, 0, DENSE, DENSE]
    x = layer.random_inputs(len(slots))
    kernels = tuned(sizes)
    assert_close(kernels, layer.apply(kernels, x, slots), layer.expected(x, slots))


def test_a_program_takes_many_tiles_and_skips_the_padding():
    """The grid has three programs for 18 tiles and 22 of padding."""
    layer = Layer(inputs=72, widths=(40,), dtype=torch.float32)
    slots = [LOW, ELSEWHERE, DENSE, 0] * 5 + [HIGH] * 19 + [LOW]
    x = layer.random_inputs(len(slots))
    kernels = tuned(lora.TileSizes(programs=1), torch.float32)
    assert_close(kernels, layer.apply(kernels, x, slots), layer.expected(x, slots))


@pytest.mark.parametrize("page_lines", [1, 4096])
def test_pages_of_any_size(page_lines):
    layer = Layer(inputs=136, widths=(136,))
    x = layer.random_inputs(1)
    kernels = tuned(BY_TOKEN)
    assert_close(kernels, layer.apply(kernels, x, [DENSE], page_lines=page_lines), layer.expected(x, [DENSE]))


@pytest.mark.parametrize("sizes", [BY_TOKEN, BY_TILE], ids=["by token", "by tile"])
def test_neighbours_change_no_bit_of_a_token(sizes):
    layer = Layer(inputs=300, widths=(40,), dtype=torch.float32)
    x = layer.random_inputs(3)
    kernels = tuned(sizes, torch.float32)
    alone = layer.apply(kernels, x, [0, LOW, 0], rank=5, dense=False)
    in_a_run = layer.apply(kernels, x, [LOW, LOW, LOW], rank=5, dense=False)
    among_others = layer.apply(kernels, x, [HIGH, LOW, DENSE], rank=lora.REPLAYED_RANK)
    assert alone[1].equal(in_a_run[1])
    assert alone[1].equal(among_others[1])


def launches(tokens, inputs, widths, rank, dense=False):
    """Returns the launches of one product, by kernel, and runs none of them."""
    found = {}

    def launch(kernel, grid, **arguments):
        found[kernel.__name__] = SimpleNamespace(grid=grid, **arguments)

    segments = padded_segments(PagedPool.empty(), [1] * tokens, rank, dense)
    x = torch.empty(tokens, inputs, dtype=torch.bfloat16, device="meta")
    lora.run(launch, lora.TileSizes(), None, Slices(0, widths), segments, x, lambda: x.new_empty(tokens, sum(widths)))
    return found


def test_only_a_dense_difference_costs_a_third_launch():
    assert list(launches(32, 4096, (4096,), rank=16)) == ["shrink", "expand_tokens"]
    assert list(launches(48, 4096, (4096,), rank=16)) == ["shrink", "expand"]
    assert list(launches(48, 4096, (4096,), rank=16, dense=True)) == ["shrink", "add_dense", "expand"]


@pytest.mark.parametrize("tokens", [1, 512, 1024, 3000, 8192])
def test_the_scratch_space_stays_modest_at_the_highest_rank(tokens):
    shrink = launches(tokens, 4096, (4096, 1024, 1024), rank=lora.REPLAYED_RANK)["shrink"]
    assert shrink.shrunk.nbytes <= 48 << 20


def test_room_for_tiles_does_not_grow_a_grid():
    expand = launches(512, 4096, (14336, 14336), rank=lora.REPLAYED_RANK)["expand"]
    assert expand.tile_count == 512
    assert math.prod(expand.grid) == 112 * 32  # blocks of columns, times the tiles of one 512-token prompt


@pytest.mark.parametrize("name", [field.name for field in fields(lora.TileSizes)])
@pytest.mark.parametrize("value", [-1, 256.0, "256"])
def test_a_bad_tile_size_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        lora.TileSizes(**{name: value})
