"""Compiles what the back end would launch for real models' shapes and for awkward ones, and prints a report."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorakeet.kernels.gpu import backend
from lorakeet.kernels.interface import FP8_CACHE, Activation, Convolution, DeltaRule, Draws, Heads, Norm, Slices, Weight
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.kernels.quantized import Code, Scaling
from lorakeet.kernels.step import Guesses, StepBuffers
from lorakeet.link.plan import Chunk

WARP_THREADS = 32


class AbsentGPU:
    """Enough of a driver for Triton to specialise and compile a kernel, just as it does for a launch."""

    def __init__(self, architecture):
        self._target = GPUTarget("cuda", architecture, WARP_THREADS)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def resources_of(cubin):
    """Returns a thread's registers, and the bytes of its stack, where it spills what they cannot hold."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(stack)}


class Compiler(backend.TritonKernels):
    """Compiles each kernel in place of launching it."""

    def launch(self, kernel, grid, **arguments):
        compiled = kernel.warmup(grid=grid, **arguments)
        ptx = compiled.asm["ptx"]
        report = {
            "kernel": kernel.__name__,
            "variant": compiled.hash,
            "cubin": len(compiled.asm["cubin"]),
            "shared": compiled.metadata.shared,
            **resources_of(compiled.asm["cubin"]),
            "tensor_cores": "mma" in ptx,
            "wide_loads": ".v4." in ptx or "cp.async" in ptx,
            "dtype": str(self.dtype),
        }
        print(json.dumps(report))


def make_step(kernels, tokens, group=1, rope_widths=()):
    """Returns a step of one row, which has an adapter."""
    table = torch.zeros(2, 8, dtype=torch.int32)
    directory = torch.zeros(2, 4, len(Field), dtype=torch.int32)
    pool = PagedPool(torch.zeros(8, 16, LINE, dtype=kernels.dtype), table, directory)
    shape = kernels.step_shape(tokens=tokens, spans=1, rank=16, group=group, max_tokens=64)
    return StepBuffers(pool, table, 64, rope_widths).prepare([Chunk(1, 0, 0, tokens, 0, 1)], shape, [Guesses(0, 0)])


def launch_everything(dtype, *, hidden, heads, kv_heads, dim, code, unusual=False):
    """An unusual layer has a window, a softcap, a partial RoPE, an FP8 cache, biases and zero points."""
    kernels = Compiler(torch.device("cpu"), dtype)
    slices = Slices(0, (heads * dim, kv_heads * dim, kv_heads * dim))
    outputs = sum(slices.widths)

    layer = Heads(count=heads, dim=dim, scale=dim**-0.5, rope=0)
    if unusual:
        layer = replace(layer, rope=1, softcap=30.0, behind=9, ahead=9, kv_scales=torch.ones(2, kv_heads))
    cache = torch.zeros(1, *kernels.kv_page_shape(kv_heads, dim), dtype=FP8_CACHE if unusual else dtype)
    for count in (1, 40):
        step = make_step(kernels, count, group=heads // kv_heads, rope_widths=[dim, 16])
        qkv = torch.zeros(count, outputs, dtype=dtype)
        kernels.attention(qkv, cache, layer, step)
    kernels.attention(qkv, cache, replace(layer, rope=None, softcap=50.0), step)

    x = torch.zeros(count, hidden, dtype=dtype)
    with mock.patch.object(backend.functional, "linear", return_value=qkv):
        kernels.linear(x, Weight(x, None, outputs, hidden), slices, step.segments)
    vector = torch.zeros(hidden)
    bias = vector if unusual else None
    scaling = Scaling(code, columns=hidden, group=128, scales=vector, offsets=bias, order=None)
    values = torch.zeros(1, dtype=torch.int8)
    for each in (scaling, replace(scaling, code=Code.TABLE4, group=64, offsets=None, table=vector)):
        kernels.linear(x, Weight(values, None, outputs, hidden, each), slices, step.segments)
    kernels.add_norm(x, x, Norm(vector, bias, 1e-5, 0), step.segments)
    kernels.short_conv(x, torch.zeros(1, 2, hidden, dtype=dtype), Convolution(torch.zeros(3, hidden), bias, 0), step)
    for activation in Activation:
        kernels.activate(x, activation, step.segments)
        kernels.gated_activation(x, activation, step.segments)
    kernels.sample(torch.zeros(1, 300), Draws(torch.zeros(1, 3), torch.zeros(1, 3, dtype=torch.int32)))


def launch_wide_attention(dtype, *, heads, dim, stores=True):
    """The layer has one KV head, as Gemma's small models do."""
    kernels = Compiler(torch.device("cpu"), dtype)
    layer = Heads(count=heads, dim=dim, scale=1.0, rope=0, behind=511, stores=stores)
    cache = torch.zeros(1, *kernels.kv_page_shape(1, dim), dtype=dtype)
    for count in (1, 40):
        step = make_step(kernels, count, group=heads, rope_widths=[dim])
        kernels.attention(torch.zeros(count, (heads + 2) * dim, dtype=dtype), cache, layer, step)


def launch_delta_net(dtype, *, key_heads, value_heads, key_dim, value_dim):
    kernels = Compiler(torch.device("cpu"), dtype)
    rule = DeltaRule(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        decay_log=torch.zeros(value_heads),
        decay_module=1,
        step_bias=torch.zeros(value_heads),
        step_bias_module=2,
        draft_tokens=3,
    )
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    convolution = Convolution(torch.zeros(4, channels), None, 0)
    ring = torch.zeros(1, 6, channels, dtype=dtype)
    state = torch.zeros(1, *kernels.delta_state_shape(rule))
    for count in (1, 2, 3, 16, 33, 40):
        step = make_step(kernels, count)
        qkv = kernels.causal_conv(torch.zeros(count, channels, dtype=dtype), ring, convolution, step)
        kernels.delta_rule(qkv, torch.zeros(count, 2 * value_heads, dtype=dtype), state, rule, step)


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGPU(architecture=int(sys.argv[1])))
    launch_everything(torch.bfloat16, hidden=4096, heads=32, kv_heads=8, dim=128, code=Code.FP8)
    launch_everything(torch.float16, hidden=104, heads=3, kv_heads=1, dim=72, code=Code.INT4, unusual=True)
    launch_everything(torch.float32, hidden=576, heads=9, kv_heads=3, dim=64, code=Code.INT8)
    launch_wide_attention(torch.bfloat16, heads=4, dim=256)
    launch_wide_attention(torch.bfloat16, heads=8, dim=512, stores=False)
    launch_wide_attention(torch.float32, heads=8, dim=512)
    launch_delta_net(torch.bfloat16, key_heads=16, value_heads=48, key_dim=128, value_dim=128)
    launch_delta_net(torch.float32, key_heads=16, value_heads=16, key_dim=128, value_dim=128)
    launch_delta_net(torch.float16, key_heads=1, value_heads=2, key_dim=24, value_dim=40)
