"""Races the FP8 and INT4 products against the 16-bit one, and against torch's own for the same weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet.executor.process.tuning_file import card_name, load_tuning
from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.quantized import Code, Quantized
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.report import Report
from scripts.gpu_check.workloads import (
    INT4_GROUP,
    TOLERANCE,
    Call,
    base_product,
    copy_weight,
    draw_quantized,
    graph_seconds,
    layer_products,
    layers_beyond_cache,
    worst_error,
)

FP8 = torch.float8_e4m3fn
INNER_K_TILES = 8  # of 16 columns, in torch's packed layout

MakeCall = Callable[[Tensor], Call]  # for some inputs, on a new copy of the weights


class Contender(NamedTuple):
    name: str
    code: Code  # of the matrix that it is given
    bits: int  # that it keeps of each weight
    prepare: Callable[[TritonKernels, Quantized], MakeCall]


def run(bench: Bench, report: Report) -> None:
    tuning = load_tuning(bench.saved_tuning, card_name(bench.device))
    kernels = TritonKernels(bench.device, bench.dtype, tuning)
    products = layer_products(bench.sizes)
    matrices = {}
    for code in (Code.FP8, Code.INT4):
        matrices[code] = {product.name: draw_quantized(bench, code, product) for product in products}

    contenders = [
        Contender(bench.dtype_name, Code.FP8, 16, _prepare_widened),
        Contender("Lorakeet's FP8", Code.FP8, 8, _prepare_ours),
        Contender("torch._scaled_mm", Code.FP8, 8, _prepare_scaled_mm),
        Contender("Lorakeet's INT4", Code.INT4, 4, _prepare_ours),
        Contender("torch._weight_int4pack_mm", Code.INT4, 4, _prepare_int4pack_mm),
    ]
    for contender in contenders:
        with report.part(contender.name):
            _race(bench, report, kernels, contender, matrices[contender.code])


def _race(
    bench: Bench, report: Report, kernels: TritonKernels, contender: Contender, matrices: dict[str, Quantized]
) -> None:
    sizes = bench.sizes
    prepared = {name: contender.prepare(kernels, matrix) for name, matrix in matrices.items()}
    errors = []
    for tokens in dict.fromkeys([1, sizes.rows, sizes.chunk, sizes.prompt]):
        layer_seconds = 0.0
        for name, matrix in matrices.items():
            # The inputs are exact in FP8, so one tolerance suits the contender that rounds them too.
            x = bench.random(tokens, len(matrix.groups)).to(FP8).to(bench.dtype)
            copies = layers_beyond_cache(bench, matrix.values.numel() * contender.bits // 8)
            calls = [prepared[name](x) for _ in range(copies)]
            errors.append(worst_error(calls[0](), x.float() @ _widen(matrix, bench.device).T))
            seconds = graph_seconds(bench, kernels, calls) / copies
            report.figure(f"{contender.name}, {tokens} tokens, {name}", 1e6 * seconds, "us", detail=True)
            layer_seconds += seconds
        report.figure(f"{contender.name}, {tokens} tokens", 1e6 * layer_seconds, "us a layer")
    report.check(f"{contender.name} matches float32", max(errors) < TOLERANCE, f"relative error {max(errors):.2g}")


def _widen(matrix: Quantized, device: torch.device) -> Tensor:
    values = matrix.values.to(device)
    if matrix.code is Code.FP8:
        values = values.view(FP8)
    scales = matrix.scales.to(device)
    return (values.float().view(*scales.shape, -1) * scales[:, :, None]).flatten(1)


def _prepare_widened(kernels: TritonKernels, matrix: Quantized) -> MakeCall:
    weight = kernels.pack(_widen(matrix, kernels.device))
    return lambda x: base_product(kernels, x, copy_weight(weight))


def _prepare_ours(kernels: TritonKernels, matrix: Quantized) -> MakeCall:
    weight = kernels.pack(matrix)
    return lambda x: base_product(kernels, x, copy_weight(weight))


def _prepare_scaled_mm(kernels: TritonKernels, matrix: Quantized) -> MakeCall:
    """Its time includes rounding the inputs to FP8, at a fixed scale, which is the cheapest way."""
    values = matrix.values.to(kernels.device).view(FP8)
    weight_scale = matrix.scales[0, 0].to(kernels.device)
    input_scale = torch.ones_like(weight_scale)

    def multiply(x: Tensor, weights: Tensor) -> Tensor:
        return torch._scaled_mm(x.to(FP8), weights.T, scale_a=input_scale, scale_b=weight_scale, out_dtype=x.dtype)

    return lambda x: partial(multiply, x, values.clone())


def _prepare_int4pack_mm(kernels: TritonKernels, matrix: Quantized) -> MakeCall:
    """Its weight is (value - 8) * scale + zero. A CPU has the same product under other names."""
    unsigned = (matrix.values.to(kernels.device) + 8).to(torch.uint8)
    scales = matrix.scales.T.to(kernels.device, kernels.dtype)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], dim=2).contiguous()
    if kernels.device.type == "cuda":
        packed = torch._convert_weight_to_int4pack(unsigned[:, 0::2] << 4 | unsigned[:, 1::2], INNER_K_TILES)
        multiply = torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(unsigned.int(), INNER_K_TILES)
        multiply = torch._weight_int4pack_mm_for_cpu
    return lambda x: partial(multiply, x, packed.clone(), INT4_GROUP, scales_and_zeros.clone())
