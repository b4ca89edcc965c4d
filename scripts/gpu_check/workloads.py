"""A layer's work for each kernel that has tile sizes, as calls of a back end's public methods.

A workload draws the same numbers whatever the back end, so the reference kernels give its right answers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.interface import Heads, Kernels, Slices, Weight
from lorakeet.kernels.pool import LINE, Field, PagedPool, lines
from lorakeet.kernels.quantized import Code, Quantized
from lorakeet.kernels.sizes import ceil_div
from lorakeet.kernels.step import PAGE_TOKENS, Step, StepBuffers, make_segments
from lorakeet.link.chunks import Chunk
from scripts.gpu_check.bench import Bench, Sizes

TOLERANCE = 0.02  # of `worst_error`. Rounding to bfloat16 gives about a fifth of it.
ADAPTER_PAGE_LINES = 1 << 15  # 4 MiB, as a server's default pool has on a large card
INT4_GROUP = 128
INT4_DEVIATION = 4.6  # of values that are even from -8 to 7

Call = Callable[[], Tensor]


class Product(NamedTuple):
    """One of a layer's fused products."""

    name: str
    inputs: int
    widths: tuple[int, ...]

    @property
    def outputs(self) -> int:
        return sum(self.widths)


class Workload(NamedTuple):
    name: str
    importance: int  # its weight in the choice of tile sizes
    layer_bytes: int  # about what a layer's calls read
    make_calls: Callable[[Kernels, int], list[Call]]  # for a back end, and a number of layers with their own memory


def layer_products(sizes: Sizes) -> list[Product]:
    kv_width = sizes.kv_heads * sizes.head_dim
    products = [
        Product("qkv_proj", sizes.hidden, (sizes.hidden, kv_width, kv_width)),
        Product("o_proj", sizes.hidden, (sizes.hidden,)),
        Product("gate_up_proj", sizes.hidden, (sizes.intermediate, sizes.intermediate)),
        Product("down_proj", sizes.intermediate, (sizes.hidden,)),
    ]
    return products[: sizes.most_products]


def workloads(bench: Bench) -> dict[str, list[Workload]]:
    """By the field of `Tuning` that they depend on."""
    return {"lora": _lora_workloads(bench), "attention": _attention_workloads(bench), "quantized": _quantized(bench)}


def worst_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the largest relative error of any token. `actual` may have padding tokens. NaN counts as infinite."""
    difference = actual[: len(expected)].float() - expected
    error = (difference.norm(dim=1) / expected.norm(dim=1)).max().item()
    return math.inf if math.isnan(error) else error


def layers_beyond_cache(bench: Bench, layer_bytes: int) -> int:
    """Returns how many copies of some weights must take turns, so that none is still cached when its turn comes."""
    return ceil_div(bench.sizes.uncached_bytes, layer_bytes) + 1


def graph_seconds(bench: Bench, kernels: Kernels, calls: Sequence[Call]) -> float:
    """Times the calls as one graph, as a step runs them."""

    def forward() -> Tensor:
        for call in calls:
            output = call()
        return output

    forward()  # Nothing may be compiled during a capture.
    return bench.seconds(kernels.capture(forward))


def draw_quantized(bench: Bench, code: Code, product: Product) -> Quantized:
    """Returns a matrix on the host, as a checkpoint gives it. An FP8 one has the same scale in every row."""
    shape = (product.outputs, product.inputs)
    if code is Code.FP8:
        values = bench.random(*shape).to(torch.float8_e4m3fn).view(torch.int8)
        group = product.inputs
        scales = torch.full((product.outputs, 1), product.inputs**-0.5)
    else:
        values = torch.randint(-8, 8, shape, dtype=torch.int8, device=bench.device)
        group = INT4_GROUP
        spread = 0.5 + torch.rand(product.outputs, product.inputs // group)
        scales = (spread * product.inputs**-0.5 / INT4_DEVIATION).to(bench.dtype).float()
    return Quantized(code, values=values.cpu(), scales=scales, groups=torch.arange(product.inputs) // group)


def copy_weight(weight: Weight) -> Weight:
    scaling = weight.scaling and replace(weight.scaling, scales=weight.scaling.scales.clone())
    return replace(weight, data=weight.data.clone(), scaling=scaling)


def base_product(kernels: Kernels, x: Tensor, weight: Weight) -> Call:
    no_adapters = make_segments(PagedPool.empty(), [0] * len(x), rank=0)
    return partial(kernels.linear, x, weight, Slices(0, (weight.outputs,)), no_adapters)


def _decoding(sizes: Sizes, rows: int) -> list[Chunk]:
    return [Chunk(1 + row % sizes.rows, row, sizes.context, 1, 0, 0) for row in range(rows)]


def _mixed(sizes: Sizes) -> list[Chunk]:
    last = sizes.rows - 1
    return [*_decoding(sizes, last), Chunk(sizes.rows, last, 0, sizes.chunk, 0, 0)]


def _prompt(sizes: Sizes) -> list[Chunk]:
    return [Chunk(1, 0, 0, sizes.prompt // 2, 0, 0)]  # The reference's scores for a whole one would take gigabytes.


def _lora_workloads(bench: Bench) -> list[Workload]:
    sizes = bench.sizes
    layer_bytes = _layer_values(sizes) * bench.dtype.itemsize
    return [
        Workload("decode", 4, layer_bytes, partial(_lora_calls, bench, _decoding(sizes, sizes.rows))),
        Workload("mixed", 1, layer_bytes, partial(_lora_calls, bench, _mixed(sizes))),
        Workload("prompt", 1, layer_bytes, partial(_lora_calls, bench, _prompt(sizes))),
    ]


def _attention_workloads(bench: Bench) -> list[Workload]:
    sizes = bench.sizes
    short_rows = 2 * sizes.rows - 1
    long_row = Chunk(1, short_rows, sizes.long_row, 1, 0, 0)
    token_bytes = 2 * sizes.kv_heads * sizes.head_dim * bench.dtype.itemsize

    def workload(name: str, importance: int, chunks: list[Chunk]) -> Workload:
        layer_bytes = token_bytes * sum(chunk.start + chunk.count for chunk in chunks)
        return Workload(name, importance, layer_bytes, partial(_attention_calls, bench, chunks))

    return [
        workload("decode", 4, _decoding(sizes, sizes.rows)),
        workload("long row", 1, [*_decoding(sizes, short_rows), long_row]),
        workload("mixed", 1, _mixed(sizes)),
        workload("prompt", 1, _prompt(sizes)),
    ]


def _quantized(bench: Bench) -> list[Workload]:
    sizes = bench.sizes
    listed = []
    for code in (Code.FP8, Code.INT4):
        layer = QuantizedLayer(bench, code)
        layer_bytes = _layer_values(sizes) * code.bits // 8
        for tokens in (1, sizes.rows):
            listed.append(Workload(f"{code.name} at {tokens} rows", 1, layer_bytes, partial(layer.calls, tokens)))
    return listed


def _layer_values(sizes: Sizes) -> int:
    return sum(product.inputs * product.outputs for product in layer_products(sizes))


def _lora_calls(bench: Bench, chunks: Sequence[Chunk], kernels: Kernels, layers: int) -> list[Call]:
    """Each call has its base product too, since the adapters' kernels may run beside it."""
    torch.manual_seed(0)
    products = layer_products(bench.sizes) * layers
    pool = _draw_pool(bench, products)
    step = _prepare_step(bench, kernels, chunks, pool, rank=bench.sizes.rank)
    calls = []
    module = 0
    for product in products:
        weight = kernels.pack(bench.random(product.outputs, product.inputs, scale=product.inputs**-0.5))
        x = _draw_tokens(bench, kernels, chunks, step, product.inputs)
        calls.append(partial(kernels.linear, x, weight, Slices(module, product.widths), step.segments))
        module += len(product.widths)
    return calls


def _draw_pool(bench: Bench, products: Sequence[Product]) -> PagedPool:
    """Every adapter has the same layout, and pages of its own. Its update is about as large as the base product."""
    sizes = bench.sizes
    entries = []
    end = 1
    for product in products:
        scale = torch.tensor((product.inputs * sizes.rank) ** -0.5).view(torch.int32).item()
        for width in product.widths:
            b_address = end + sizes.rank * lines(product.inputs)
            entry = {Field.RANK: sizes.rank, Field.SCALE: scale, Field.A: end, Field.B: b_address}
            entries.append([entry.get(field, 0) for field in Field])
            end = b_address + sizes.rank * lines(width)

    page_lines = min(ADAPTER_PAGE_LINES, 1 << end.bit_length())
    own_pages = ceil_div(end, page_lines)
    page_table = torch.randperm(sizes.rows * own_pages, dtype=torch.int32).view(sizes.rows, own_pages)
    directory = torch.tensor([entries] * sizes.rows, dtype=torch.int32)
    return PagedPool(  # Slot 0 is the base model's.
        storage=bench.random(sizes.rows * own_pages, page_lines, LINE),
        page_table=functional.pad(page_table, (0, 0, 1, 0)).to(bench.device),
        directory=functional.pad(directory, (0, 0, 0, 0, 1, 0)).to(bench.device),
    )


def _attention_calls(bench: Bench, chunks: Sequence[Chunk], kernels: Kernels, layers: int) -> list[Call]:
    torch.manual_seed(0)
    sizes = bench.sizes
    step = _prepare_step(bench, kernels, chunks, PagedPool.empty(), rank=0)
    heads = Heads(count=sizes.heads, dim=sizes.head_dim, scale=sizes.head_dim**-0.5, rope=0)
    page_count = sum(map(_count_pages, chunks))
    caches = bench.random(page_count, layers, *kernels.kv_page_shape(sizes.kv_heads, sizes.head_dim))
    calls = []
    for layer in range(layers):
        qkv = _draw_tokens(bench, kernels, chunks, step, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim)
        calls.append(partial(kernels.attention, qkv, caches[:, layer], heads, step))
    return calls


def _prepare_step(bench: Bench, kernels: Kernels, chunks: Sequence[Chunk], pool: PagedPool, rank: int) -> Step:
    sizes = bench.sizes
    page_counts = list(map(_count_pages, chunks))
    page_table = torch.zeros(sizes.most_rows, ceil_div(sizes.max_positions, PAGE_TOKENS), dtype=torch.int32)
    for chunk, pages in zip(chunks, torch.randperm(sum(page_counts)).split(page_counts), strict=True):
        page_table[chunk.row, : len(pages)] = pages

    tokens = sum(chunk.count for chunk in chunks)
    shape = kernels.step_shape(
        tokens=tokens,
        spans=len(chunks),
        rank=rank,
        dense=False,
        group=sizes.heads // sizes.kv_heads,
        max_tokens=sizes.prompt,
    )
    step = StepBuffers(pool, page_table.to(bench.device), sizes.prompt, [sizes.head_dim]).prepare(chunks, shape)
    angles = torch.randn(tokens, sizes.head_dim // 2, device=bench.device)
    step.ropes[0][:tokens] = torch.cat([angles.cos(), angles.sin()], dim=1)
    return step


def _count_pages(chunk: Chunk) -> int:
    return ceil_div(chunk.start + chunk.count, PAGE_TOKENS)


def _draw_tokens(bench: Bench, kernels: Kernels, chunks: Sequence[Chunk], step: Step, width: int) -> Tensor:
    tokens = sum(chunk.count for chunk in chunks)
    padded = functional.pad(bench.random(tokens, width), (0, 0, 0, step.shape.tokens - tokens))
    return padded.to(kernels.activation_dtype)


class QuantizedLayer:
    """Packing takes seconds on the host, so each back end does it once."""

    def __init__(self, bench: Bench, code: Code) -> None:
        self._bench = bench
        self._code = code
        self._packed: dict[str, list[Weight]] = {}

    def calls(self, tokens: int, kernels: Kernels, layers: int) -> list[Call]:
        if kernels.name not in self._packed:
            torch.manual_seed(0)
            matrices = (
                draw_quantized(self._bench, self._code, product) for product in layer_products(self._bench.sizes)
            )
            self._packed[kernels.name] = [kernels.pack(matrix) for matrix in matrices]

        torch.manual_seed(1)
        calls = []
        for weight in self._packed[kernels.name] * layers:
            x = self._bench.random(tokens, weight.inputs).to(kernels.activation_dtype)
            calls.append(base_product(kernels, x, copy_weight(weight)))
        return calls
