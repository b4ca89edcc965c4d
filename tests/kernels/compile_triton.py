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


LAUNCH_OPTIONS = ("num_warps", "num_stages")
WARP_THREADS = 32


def source_of(kernel, arguments):
    """Specialises a kernel as a launch would, with every tensor aligned to 16 bytes."""
    signature = {}
    constants = {}
    attributes = {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = TYPES[value.dtype]
            attributes[(index,)] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = TYPES[type(value)]
    return ASTSource(kernel, signature, constants, attributes)


class Compiler(backend.TritonKernels):
    """Compiles each kernel in place of launching it, for the architecture on the command line."""

    def launch(self, kernel, grid, **arguments):
        options = {name: arguments[name] for name in LAUNCH_OPTIONS if name in arguments}
        target = GPUTarget("cuda", int(sys.argv[1]), WARP_THREADS)
        compiled = triton.compile(source_of(kernel, arguments), target=target, options=options)
        ptx = compiled.asm["ptx"]
        report = {
            "kernel": kernel.__name__,
            "cubin": len(compiled.asm["cubin"]),
            "shared": compiled.metadata.shared,
            "tensor_cores": "mma" in ptx,
            "wide_loads": ".v4." in ptx or "cp.async" in ptx,
            "dtype": str(self.dtype),
        }
        print(json.dumps(report))


def launch_everything(dtype, *, hidden, heads, kv_heads, dim, code, unusual=False):
    """An unusual layer has a window, a softcap, a partial RoPE, an FP8 cache, biases and zero points."""
    kernels = Compiler(torch.device("cpu"), dtype)
    table = torch.zeros(2, 8, dtype=torch.int32)
    directory = torch.zeros(2, 4, len(Field), dtype=torch.int32)
    pool = PagedPool(torch.zeros(8, 16, LINE, dtype=dtype), table, directory)
    slices = Slices(0, (heads * dim, kv_heads * dim, kv_heads * dim))
    outputs = sum(slices.widths)

    layer = Heads(count=heads, dim=dim, scale=dim**-0.5, rope=0)
    if unusual:
        layer = replace(layer, rope=1, softcap=30.0, behind=9, ahead=9, kv_scales=torch.ones(2, kv_heads))
    cache = torch.zeros(1, *kernels.kv_page_shape(kv_heads, dim), dtype=FP8_CACHE if unusual else dtype)
    for count in (1, 40):
        shape = kernels.step_shape(tokens=count, spans=1, rank=16, group=heads // kv_heads, max_tokens=64)
        step = StepBuffers(pool, table, 64, [dim, 16]).prepare([Chunk(1, 0, 0, count, 0, 1)], shape)
        qkv = torch.zeros(shape.tokens, outputs, dtype=dtype)
        kernels.attention(qkv, cache, layer, step)
    kernels.attention(qkv, cache, replace(layer, rope=None, softcap=50.0), step)

    x = torch.zeros(shape.tokens, hidden, dtype=dtype)
    with mock.patch.object(backend.functional, "linear", return_value=qkv):
        kernels.linear(x, Weight(x, None, outputs, hidden), slices, step.segments)
    vector = torch.zeros(hidden)
    bias = vector if unusual else None
    scaling = Scaling(code, columns=hidden, group=128, scales=vector, zeros=bias, order=None)
    values = torch.zeros(1, dtype=torch.int8)
    for each in (scaling, replace(scaling, code=Code.TABLE4, group=64, zeros=None, table=vector)):
        kernels.linear(x, Weight(values, None, outputs, hidden, each), slices, step.segments)
    kernels.add_norm(x, x, Norm(vector, bias, 1e-5, 0), step.segments)
    kernels.short_conv(x, torch.zeros(1, 2, hidden, dtype=dtype), Convolution(torch.zeros(3, hidden), bias, 0), step)
    for activation in Activation:
        kernels.activate(x, activation, step.segments)
        kernels.gated_activation(x, activation, step.segments)
    kernels.sample(torch.zeros(1, 300), Draws(torch.zeros(1, 3), torch.zeros(1, 3, dtype=torch.int32)))


if __name__ == "__main__":
    launch_everything(torch.bfloat16, hidden=4096, heads=32, kv_heads=8, dim=128, code=Code.FP8)
    launch_everything(torch.float16, hidden=104, heads=3, kv_heads=1, dim=72, code=Code.INT4, unusual=True)
    launch_everything(torch.float32, hidden=576, heads=9, kv_heads=3, dim=64, code=Code.INT8)
