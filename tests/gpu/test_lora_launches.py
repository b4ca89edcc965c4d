"""What the LoRA launches compile, and how they use streams, on the pretend GPU."""

from unittest import mock

import pytest
import torch

from lorakeet.common.config import MAX_RANK
from lorakeet.kernels.gpu import lora
from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.gpu.tuning import Tuning
from lorakeet.kernels.interface import Slices
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.kernels.step import make_segments
from tests.kernels.test_lora import BY_TILE, BY_TOKEN, DENSE, HIGH, LOW, Layer, padded_segments
from tests.kernels.test_parity import activations, assert_close, make_pool

CUDA = torch.device("cuda")


def test_a_layer_compiles_each_kernel_once(gpu):
    gpu.counting = True
    kernels = TritonKernels(CUDA, torch.bfloat16)
    weight = kernels.pack(torch.zeros(64, 4096, dtype=torch.bfloat16), None)
    for page_lines, pages, first_module in [(2, 1, 0), (1024, 7, 1), (65536, 16, 16)]:
        pool = PagedPool(
            storage=kernels.allocate((1, page_lines, LINE), kernels.dtype),
            page_table=kernels.allocate((3, pages), torch.int32),
            directory=kernels.allocate((3, 20, len(Field)), torch.int32),
        )
        for tokens, rank in [(1, 1), (2, 16), (16, 24), (33, 64), (512, 256), (1501, 8), (5000, 512)]:
            slots = [1 + token % 2 for token in range(tokens)]
            x = torch.empty(tokens, 4096, dtype=kernels.dtype, device=CUDA)
            kernels.linear(x, weight, Slices(first_module, (64,)), make_segments(pool, slots, rank))
    assert sorted(variant.kernel for variant in gpu.variants) == ["add_dense", "expand", "expand_tokens", "shrink"]


class Product:
    """One product of three tokens, whose inputs are made on the stream that runs it, as a model's are."""

    def __init__(self, sizes):
        self.layer = Layer(inputs=72, widths=(40,), dtype=torch.float32)
        self.kernels = TritonKernels(CUDA, torch.float32, Tuning(lora=sizes))
        self.weight = self.kernels.pack(self.layer.matrix.float(), None)
        self.pool = make_pool(self.kernels, self.layer.adapters)
        self.segments = padded_segments(self.pool, [LOW, 0, 0], lora.REPLAYED_RANK, dense=True)
        self.source = torch.zeros(3, self.layer.inputs, device=CUDA)

    def __call__(self):
        return self.kernels.linear(self.source + 0, self.weight, self.layer.slices, self.segments)

    def rewrite(self, x, slots):
        self.source.copy_(activations(self.kernels, x))
        segments = padded_segments(self.pool, slots, lora.REPLAYED_RANK, dense=True)
        self.segments.slots.copy_(segments.slots)
        self.segments.tiles.copy_(segments.tiles)


@pytest.mark.parametrize("sizes", [BY_TOKEN, BY_TILE], ids=["by token", "by tile"])
def test_a_graph_that_forks_serves_other_adapters(gpu, sizes):
    product = Product(sizes)
    replay = product.kernels.capture(product)
    for slots in ([HIGH, DENSE, LOW], [0, LOW, LOW]):
        x = product.layer.random_inputs(3)
        product.rewrite(x, slots)
        assert_close(product.kernels, replay(), product.layer.expected(x, slots))


@pytest.mark.parametrize(("overlap", "captured", "forks"), [(1, True, True), (0, True, False), (1, False, False)])
def test_shrink_forks_only_in_a_graph(gpu, overlap, captured, forks):
    gpu.counting = True
    product = Product(lora.TileSizes(overlap=overlap))
    streams = {}

    def launch(kernel, grid, **_):
        streams[kernel.__name__] = torch.cuda.current_stream()

    with mock.patch.object(product.kernels, "launch", launch):
        if captured:
            product.kernels.capture(product)
        else:
            product()
    assert (streams["shrink"] is not streams["expand_tokens"]) == forks


def test_a_base_product_that_fails_in_a_capture_raises_its_own_error(gpu):
    gpu.counting = True
    product = Product(BY_TOKEN)
    failing = mock.patch("torch.nn.functional.linear", side_effect=torch.OutOfMemoryError)
    with failing, pytest.raises(torch.OutOfMemoryError):
        product.kernels.capture(product)


@pytest.mark.parametrize("dense", [False, True])
def test_every_rank_that_loads_is_replayed(dense):
    for rank in range(1, MAX_RANK + 1):
        assert lora.classify(rank, dense) in lora.REPLAYED_CLASSES
    for rank in (1, MAX_RANK, 3 * MAX_RANK):
        assert lora.classify(rank, dense).rank >= rank
        assert lora.classify(rank, dense).dense == dense
    assert lora.classify(0, dense) == lora.NO_ADAPTERS
