"""Calls each operation of a back end as a model does, on tensors that have a model's shapes and no meaning."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch

from lorakeet.kernels.interface import (
    FP8_CACHE,
    Adjustment,
    Adjustments,
    Convolution,
    DeltaRule,
    Draws,
    Norm,
    Slices,
    TokenMasks,
    Unpacked,
    Weight,
)
from lorakeet.kernels.mixture import Mixture
from lorakeet.kernels.pool import LINE, Field, PagedPool
from lorakeet.kernels.quantized import TABLE_LENGTH, Code, Quantized
from lorakeet.kernels.step import Guesses, StepBuffers
from lorakeet.link.chunks import Chunk

MAX_TOKENS = 2048
MODULES = 7


class Batch(NamedTuple):
    """A step, and the sizes of the memory that the executor has at the time."""

    name: str
    counts: tuple[int, ...]  # the tokens of each row
    rank: int = 16
    dense: bool = False
    page_lines: int = 1024  # of the adapter pool
    table_pages: int = 4096  # in a row of each page table


DECODE = Batch("decode", (1,) * 32)
MIXED = Batch("mixed", (1,) * 31 + (400,))
BOTH = (DECODE, MIXED)


def make_step(kernels, batch, group=1, rope_widths=()):
    rows = len(batch.counts)
    table = torch.zeros(rows + 1, batch.table_pages, dtype=torch.int32)
    directory = torch.zeros(rows + 1, MODULES, len(Field), dtype=torch.int32)
    pool = PagedPool(torch.empty(2, batch.page_lines, LINE, dtype=kernels.dtype), table, directory)
    shape = kernels.step_shape(
        tokens=sum(batch.counts), spans=rows, rank=batch.rank, group=group, max_tokens=MAX_TOKENS, dense=batch.dense
    )
    chunks = []
    for row, count in enumerate(batch.counts):
        slot = row + 1 if batch.rank else 0
        chunks.append(Chunk(slot, row, 0, count, 0, 1))
    return StepBuffers(pool, table[1:], MAX_TOKENS, rope_widths).prepare(chunks, shape, [Guesses(0, 0)] * rows)


def steps(kernels, use, batches, **options):
    for batch in batches:
        kernels.use = f"{use}, {batch.name}"
        yield make_step(kernels, batch, **options)


def activations(kernels, step, width):
    return torch.empty(step.shape.tokens, width, dtype=kernels.dtype)


def linear(kernels, name, inputs, widths, batches=BOTH):
    outputs = sum(widths)
    weight = Weight(torch.empty(outputs, inputs, dtype=kernels.dtype), None, outputs, inputs)
    for step in steps(kernels, name, batches):
        with mock.patch("torch.nn.functional.linear", return_value=activations(kernels, step, outputs)):
            kernels.linear(activations(kernels, step, inputs), weight, Slices(0, widths), step.segments)


def quantized_matrix(code, *, inputs, outputs, group, zeros=False):
    groups = torch.arange(inputs) // group
    scales = torch.ones(outputs, int(groups[-1]) + 1)
    return Quantized(
        code,
        values=torch.zeros(outputs, inputs, dtype=torch.int8),
        scales=scales,
        groups=groups,
        zeros=scales if zeros else None,
        table=torch.zeros(TABLE_LENGTH) if code is Code.TABLE4 else None,
    )


def quantized_linear(kernels, code, *, inputs, outputs, group, zeros=False, bias=False, batches=BOTH):
    matrix = quantized_matrix(code, inputs=inputs, outputs=outputs, group=group, zeros=zeros)
    weight = kernels.pack(matrix, torch.zeros(outputs) if bias else None)
    without_adapters = [batch._replace(rank=0) for batch in batches]
    for step in steps(kernels, f"{code.name} in groups of {group}", without_adapters):
        with mock.patch("torch.nn.functional.linear"):
            kernels.linear(activations(kernels, step, inputs), weight, Slices(0, (outputs,)), step.segments)


def mixture(kernels, routing, *, experts, hidden, inner, code=None, group=32, clamp=None, batches=BOTH):
    """The stacks hold one expert, and say that they hold them all."""

    def stack(inputs, outputs):
        matrix = torch.empty(outputs, inputs)
        if code:
            matrix = quantized_matrix(code, inputs=inputs, outputs=outputs, group=group)
        return replace(
            kernels.pack_stack([Unpacked(matrix, torch.zeros(outputs) if clamp else None)], 0), count=experts
        )

    layer = Mixture(
        routing=routing,
        choice_bias=torch.zeros(experts) if routing.by_sigmoid else None,
        first_expert=0,
        gate=stack(hidden, inner),
        up=stack(hidden, inner),
        down=stack(inner, hidden),
        clamp=clamp,
    )
    for step in steps(kernels, f"{experts} experts", batches):
        kernels.mix_experts(
            activations(kernels, step, hidden), activations(kernels, step, experts), layer, step.segments
        )


def attention(kernels, name, heads, kv_heads, *, rotated=None, batches=BOTH):
    dtype = kernels.dtype if heads.kv_scales is None else FP8_CACHE
    cache = torch.empty(2, *kernels.kv_page_shape(kv_heads, heads.dim), dtype=dtype)
    all_heads = heads.count + 2 * kv_heads if heads.stores else heads.count
    for step in steps(kernels, name, batches, group=heads.count // kv_heads, rope_widths=[rotated or heads.dim]):
        kernels.attention(activations(kernels, step, all_heads * heads.dim), cache, heads, step)


def residual_norm(kernels, width, *, centred=False, batches=BOTH):
    norm = Norm(torch.empty(width), torch.empty(width) if centred else None, 1e-5, 0)
    for step in steps(kernels, "residual", batches):
        x = activations(kernels, step, width)
        kernels.add_norm(x, x, norm, step.segments)


def head_norm(kernels, *, heads, dim, batches=BOTH):
    for step in steps(kernels, "heads", batches):
        kernels.norm_heads(
            activations(kernels, step, heads * dim), Norm(torch.empty(dim), None, 1e-5, 0), step.segments
        )


def activation(kernels, function, width, *, gated=True, batches=BOTH):
    for step in steps(kernels, function.name, batches):
        if gated:
            kernels.gated_activation(activations(kernels, step, 2 * width), function, step.segments)
        else:
            kernels.activate(activations(kernels, step, width), function, step.segments)


def short_convolution(kernels, channels, *, bias=False, batches=BOTH):
    convolution = Convolution(torch.empty(3, channels), torch.empty(channels) if bias else None, 0)
    state = torch.empty(2, 2, channels, dtype=kernels.dtype)
    for step in steps(kernels, "convolution", batches):
        kernels.short_conv(activations(kernels, step, 3 * channels), state, convolution, step)


def delta_net(kernels, *, key_heads, value_heads, key_dim, value_dim, batches=BOTH):
    rule = DeltaRule(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        decay_log=torch.empty(value_heads),
        decay_module=1,
        step_bias=torch.empty(value_heads),
        step_bias_module=2,
        draft_tokens=3,
    )
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    convolution = Convolution(torch.empty(4, channels), None, 0)
    ring = torch.empty(2, 6, channels, dtype=kernels.dtype)
    state = torch.empty(2, *kernels.delta_state_shape(rule))
    for step in steps(kernels, "DeltaNet", batches):
        qkv = kernels.causal_conv(activations(kernels, step, channels), ring, convolution, step)
        kernels.delta_rule(qkv, activations(kernels, step, 2 * value_heads), state, rule, step)


def sampling(kernels, vocabulary):
    kernels.use = "sampling"
    rows = len(DECODE.counts)
    draws = Draws(torch.zeros(rows, 3), torch.zeros(rows, 3, dtype=torch.int32))
    logits = torch.empty(rows, vocabulary)
    records = torch.zeros(rows, len(Adjustment._fields), dtype=torch.int32)
    histories = torch.zeros(rows, MAX_TOKENS, dtype=torch.int32)
    kernels.adjust(logits, Adjustments(records, torch.ones(rows, 3), torch.zeros(0, 2, dtype=torch.int32), histories))
    bits = torch.zeros(rows, (vocabulary + 7) // 8, dtype=torch.uint8)
    kernels.sample(kernels.mask(logits, TokenMasks(torch.arange(rows, dtype=torch.int32), bits)), draws)
