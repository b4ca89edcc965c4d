"""The shapes that are compiled. Llama is whole, and each other model adds only what its kind of family brings."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from lorakeet.kernels.interface import UNLIMITED, Activation, Heads
from lorakeet.kernels.mixture import Clamp, Routing
from lorakeet.kernels.quantized import Code
from tests.kernels.compiled import operations
from tests.kernels.compiled.operations import DECODE, MIXED, Batch

ARCHITECTURES = (80, 90, 100)

DENSE = Batch("dense difference", DECODE.counts, dense=True)
LONG = Batch("long prompt", (2000,))
# A recurrent layer must compile nothing more for any of these.
OTHER_SIZES = (
    Batch("one row", (1,), page_lines=1, table_pages=1),
    Batch("a draft", (4, 4, 4), rank=64, page_lines=16, table_pages=3),
    Batch("a short prompt", (17,), rank=8, table_pages=33),
    Batch("a long prompt", (1, 777), rank=200),
)


def llama(kernels):
    """Llama-3.1-8B."""
    operations.linear(kernels, "qkv", 4096, (4096, 1024, 1024), batches=(DECODE, MIXED, DENSE))
    operations.linear(kernels, "down", 14336, (4096,))
    operations.attention(kernels, "attention", Heads(count=32, dim=128, scale=128**-0.5, rope=0), kv_heads=8)
    operations.residual_norm(kernels, 4096)
    operations.activation(kernels, Activation.SILU, 14336)
    operations.sampling(kernels, 128256)


def quantized_llama(kernels):
    """Llama-3.1-8B's o_proj as the common formats store it, and its cache in FP8."""
    sizes = {"inputs": 4096, "outputs": 4096}
    operations.quantized_linear(kernels, Code.FP8, **sizes, group=4096)
    operations.quantized_linear(kernels, Code.INT8, **sizes, group=32)
    operations.quantized_linear(kernels, Code.INT4, **sizes, group=128, zeros=True, batches=(DECODE, MIXED, LONG))
    operations.quantized_linear(kernels, Code.TABLE4, **sizes, group=64)
    heads = Heads(count=32, dim=128, scale=128**-0.5, rope=0, kv_scales=torch.ones(2, 8))
    operations.attention(kernels, "FP8 cache", heads, kv_heads=8)


def qwen(kernels):
    """Qwen3.5-27B: the gated DeltaNet, and gated attention with wide heads of which a quarter is rotated."""
    batches = (DECODE, MIXED, *OTHER_SIZES)
    operations.delta_net(kernels, key_heads=16, value_heads=48, key_dim=128, value_dim=128, batches=batches)
    operations.head_norm(kernels, heads=48, dim=128, batches=batches)
    operations.residual_norm(kernels, 5120, batches=batches)
    operations.activation(kernels, Activation.SIGMOID, 24 * 256, batches=batches)
    operations.attention(kernels, "attention", Heads(count=24, dim=256, scale=1 / 16, rope=0), kv_heads=4, rotated=64)


def gemma(kernels):
    """Gemma 2's window and softcap, and Gemma 4's widest heads, which read an earlier layer's cache."""
    capped = Heads(count=16, dim=256, scale=1 / 16, rope=0, softcap=50.0, behind=4095)
    operations.attention(kernels, "window and softcap", capped, kv_heads=8)
    widest = Heads(count=8, dim=512, scale=1.0, rope=0, stores=False)
    operations.attention(kernels, "shared cache", widest, kv_heads=1)
    operations.activation(kernels, Activation.GELU_TANH, 14336)


def lfm2(kernels):
    """LFM2-VL: the short convolution, and the SigLIP tower."""
    operations.short_convolution(kernels, 2048, batches=(DECODE, MIXED, *OTHER_SIZES))
    tower = Heads(count=16, dim=72, scale=72**-0.5, ahead=UNLIMITED)
    operations.attention(kernels, "tower", tower, kv_heads=16, batches=[MIXED])
    operations.residual_norm(kernels, 1152, centred=True)
    operations.activation(kernels, Activation.GELU, 2048, gated=False)


def mixtures(kernels):
    """Qwen3-30B-A3B's experts, and gpt-oss-20b's in MXFP4 with its attention's sinks."""
    operations.mixture(kernels, Routing(chosen=8), experts=128, hidden=2048, inner=768)
    clamp = Clamp(7.0, 1.702)
    operations.mixture(kernels, Routing(chosen=4), experts=32, hidden=2880, inner=2880, code=Code.TABLE4, clamp=clamp)
    heads = Heads(count=64, dim=64, scale=1 / 8, rope=0, sinks=torch.zeros(64), behind=127)
    operations.attention(kernels, "sinks", heads, kv_heads=8, batches=[DECODE])


def in_float32(kernels):
    """Float32 has the largest tiles in shared memory, and takes its products without tensor cores."""
    operations.linear(kernels, "qkv", 576, (576, 192, 192), batches=(DECODE, DENSE))
    operations.quantized_linear(kernels, Code.INT8, inputs=576, outputs=576, group=576, batches=[MIXED])
    operations.attention(kernels, "attention", Heads(count=9, dim=64, scale=1 / 8, rope=0), kv_heads=3)
    widest = Heads(count=8, dim=512, scale=1.0, rope=0)
    operations.attention(kernels, "widest heads", widest, kv_heads=1, batches=[MIXED])
    operations.delta_net(kernels, key_heads=16, value_heads=16, key_dim=128, value_dim=128)


def awkward(kernels):
    """Sizes that are multiples of no tile, with every option at once."""
    operations.linear(kernels, "qkv", 104, (216, 72, 72), batches=(DECODE, DENSE))
    operations.quantized_linear(kernels, Code.INT4, inputs=104, outputs=151, group=13, zeros=True, bias=True)
    heads = Heads(count=3, dim=72, scale=0.1, rope=0, softcap=30.0, behind=9, ahead=9)
    operations.attention(kernels, "attention", replace(heads, kv_scales=torch.ones(2, 1)), kv_heads=1, rotated=16)
    routing = Routing(chosen=3, by_sigmoid=True, eps=1e-6, scale=1.5)
    operations.mixture(kernels, routing, experts=6, hidden=104, inner=40, code=Code.INT4, group=13, batches=[DECODE])
    operations.residual_norm(kernels, 104, centred=True)
    operations.short_convolution(kernels, 104, bias=True)
    operations.delta_net(kernels, key_heads=1, value_heads=2, key_dim=24, value_dim=40)


class Model(NamedTuple):
    launch_kernels: Callable
    dtype: torch.dtype = torch.bfloat16
    architectures: tuple[int, ...] = ARCHITECTURES  # for which it is compiled unless others are asked for
    is_aligned: bool = True  # Otherwise its rows do not start where a vector could be loaded.


MODELS = {
    "llama": Model(llama),
    "quantized": Model(quantized_llama),
    "qwen3.5": Model(qwen),
    "gemma": Model(gemma),
    "lfm2": Model(lfm2),
    "mixtures": Model(mixtures),
    "float32": Model(in_float32, torch.float32, architectures=(90,)),
    "awkward": Model(awkward, torch.float16, architectures=(90,), is_aligned=False),
}
