"""Compiles what the back end would launch for Llama-3.1-8B's shape and an awkward one, and prints a report."""

import json
import sys
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lorakeet.kernels.gpu import backend
from lorakeet.kernels.interface import FP8_CACHE, Activation, Convolution, Draws, Heads, Norm, Slices, Weight
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.kernels.quantized import Code, Scaling
from lorakeet.kernels.step import StepBuffers
from lorakeet.link.plan import Chunk

TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int8: "*i8",
    float: "fp32",
    int: "i32",
}


class Compiler(backend.TritonKernels):
    def launch(self, kernel, grid, *arguments, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        constants = {parameter.name: values[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
        kinds = {name: getattr(values[name], "dtype", type(values[name])) for name in kernel.arg_names}
        signature = {name: "constexpr" if name in constants else TYPES[kind] for name, kind in kinds.items()}
        aligned = [index for index, kind in enumerate(signature.values()) if kind.startswith("*")]
        source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
        compiled = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=options)
        ptx = compiled.asm["ptx"]
        report = {"kernel": kernel.__name__, "cubin": len(compiled.asm["cubin"]), "shared": compiled.metadata.shared}
        report |= {
            "tensor_cores": "mma" in ptx,
            "wide_loads": ".v4." in ptx or "cp.async" in ptx,
            "dtype": str(self.dtype),
        }
        print(json.dumps(report))


def launch_everything(dtype, hidden, heads, kv_heads, dim, code, unusual=False):
    kernels = Compiler(torch.device("cpu"), dtype)
    directory, table = torch.zeros(2, 4, len(Field), dtype=torch.int32), torch.zeros(2, 8, dtype=torch.int32)
    pool, widths = (
        PagedPool(torch.zeros(8, 16, LINE, dtype=dtype), table, directory),
        (heads * dim, *[kv_heads * dim] * 2),
    )
    for count in (1, 40):
        shape = kernels.step_shape(count, 1, 16, heads // kv_heads, 64)
        step = StepBuffers(pool, table, 64, [dim, 16]).prepare([Chunk(1, 0, 0, count, 0, 1)], shape)
        x, qkv = (torch.zeros(shape.tokens, width, dtype=dtype) for width in (hidden, sum(widths)))
        cache = torch.zeros(1, *kernels.kv_page_shape(kv_heads, dim), dtype=FP8_CACHE if unusual else dtype)
        layer = Heads(count=heads, dim=dim, scale=dim**-0.5, rope=0)
        if unusual:
            layer = replace(layer, rope=1, softcap=30.0, behind=9, ahead=9, kv_scales=torch.ones(2, kv_heads))
        kernels.attention(qkv, cache, layer, step)
    kernels.attention(qkv, cache, replace(layer, rope=None, softcap=50.0), step)
    with mock.patch.object(backend.functional, "linear", return_value=qkv):
        kernels.linear(x, Weight(x, None, sum(widths), hidden), Slices(0, widths), step.segments)
    vector, bytes_ = torch.zeros(hidden), torch.zeros(1, dtype=torch.int8)
    bias = vector if unusual else None
    scaling = Scaling(code, hidden, 128, vector, bias, None)
    kernels.linear(x, Weight(bytes_, None, sum(widths), hidden, scaling), Slices(0, widths), step.segments)
    kernels.add_norm(x, x, Norm(vector, bias, 1e-5, 0), step.segments)
    kernels.short_conv(x, torch.zeros(1, 2, hidden, dtype=dtype), Convolution(torch.zeros(3, hidden), bias, 0), step)
    for activation in Activation:
        kernels.activate(x, activation, step.segments)
        kernels.gated_activation(x, activation, step.segments)
    kernels.sample(torch.zeros(1, 300), Draws(torch.zeros(1, 3), torch.zeros(1, 3, dtype=torch.int32)))


if __name__ == "__main__":
    launch_everything(torch.bfloat16, 4096, 32, 8, 128, Code.FP8)
    launch_everything(torch.float16, 104, 3, 1, 72, Code.INT4, unusual=True)
    launch_everything(torch.float32, 576, 9, 3, 64, Code.INT8)
