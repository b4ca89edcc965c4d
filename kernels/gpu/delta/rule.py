"""Launches the delta rule's kernels, in an order that lets no program read what another is writing."""

import math

import torch
from torch import Tensor

from lorakeet.kernels.gpu.delta import chunked, records, recurrent
from lorakeet.kernels.gpu.launching import Launch, adapter_arguments, dot_size
from lorakeet.kernels.interface import UNLIMITED, DeltaRule
from lorakeet.kernels.sizes import ceil_div, round_up
from lorakeet.kernels.step import Step, StepShape

MOST_RECORD_HEADS = 8  # that one program writes
WARP_VALUES = 256  # Each thread then loads a whole vector of 16-bit values.
# Spans are given lanes until a launch has about this many programs, which is several times what a GPU runs at once.
CHUNKED_PROGRAMS = 1024
RECURRENT_PROGRAMS = 8192
ALIGNMENT = 16  # Triton makes wide loads only where it knows that offsets are multiples of this.


def state_shape(rule: DeltaRule) -> tuple[int, int]:
    """Each value head has its matrix [key_dim, value_dim], and then a record for each kept guess."""
    head_size = rule.key_dim * rule.value_dim + rule.draft_tokens * _record_size(rule)
    return rule.value_heads, round_up(head_size, ALIGNMENT)


def run(launch: Launch, qkv: Tensor, gates: Tensor, state: Tensor, rule: DeltaRule, step: Step) -> Tensor:
    tokens = len(qkv)
    heads = rule.value_heads
    y = qkv.new_empty((tokens, heads * rule.value_dim))
    queries = qkv.new_empty((tokens, rule.key_heads, rule.key_dim), dtype=torch.float32)
    operands = qkv.new_empty((tokens, rule.key_heads, 2, rule.key_dim))
    inputs = {
        "records": qkv.new_empty((tokens, heads, _record_size(rule)), dtype=torch.float32),
        "HEADS": heads,
        "KEY_DIM": rule.key_dim,
        "VALUE_DIM": rule.value_dim,
        "RECORD": _record_size(rule),
    }
    states = {
        "state": state,
        "state_stride": state.stride(0),
        "spans": step.spans,
        "span_room": len(step.spans),
        "row_table": step.page_table,
        "row_pages": step.page_table.shape[1],
        "HEAD_STRIDE": state.shape[2],
    }
    key_block = dot_size(rule.key_dim)

    head_block = math.gcd(heads, MOST_RECORD_HEADS)
    dim_block = dot_size(max(rule.key_dim, rule.value_dim))
    launch(
        records.write_records,
        grid=(tokens, heads // head_block),
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        gates=gates,
        gates_stride=gates.stride(0),
        queries=queries,
        operands=operands,
        y=y,
        **inputs,
        decay_log=rule.decay_log,
        decay_module=rule.decay_module,
        step_bias=rule.step_bias,
        step_bias_module=rule.step_bias_module,
        rows=step.rows,
        slots=step.segments.slots,
        **adapter_arguments(step.segments.pool),
        KEY_HEADS=rule.key_heads,
        QUERY_LENGTH=rule.key_dim**-0.5,
        HEAD_BLOCK=head_block,
        BLOCK=dim_block,
        num_warps=ceil_div(head_block * dim_block, WARP_VALUES),
    )

    least_chunked = UNLIMITED
    if _may_have_long_spans(step.shape):
        least_chunked = chunked.LEAST_CHUNKED.value
        chunk = chunked.CHUNK.value
        chunks = ceil_div(tokens, chunk)
        in_chunks = {
            **inputs,
            "operands": operands,
            "KEY_HEADS": rule.key_heads,
            "solvers": queries.new_empty((chunks, heads, chunk, chunk)),
            "scores": queries.new_empty((chunks, heads, chunk, chunk)),
            "KEY_BLOCK": key_block,
            "num_stages": 1,
        }
        launch(chunked.solve_chunks, grid=(chunks, heads), **in_chunks, rows=step.rows, token_room=tokens)
        grid = _grid(step, rule, strip=chunked.STRIP.value, programs=CHUNKED_PROGRAMS)
        launch(chunked.scan_chunks, grid, **in_chunks, **states, y=y)

    launch(
        recurrent.scan_tokens,
        grid=_grid(step, rule, strip=recurrent.STRIP.value, programs=RECURRENT_PROGRAMS),
        **inputs,
        **states,
        queries=queries,
        y=y,
        least_chunked=least_chunked,
        KEY_HEADS=rule.key_heads,
        KEY_BLOCK=key_block,
    )
    if rule.draft_tokens > 0:
        grid = _grid(step, rule, strip=rule.value_dim, programs=RECURRENT_PROGRAMS)
        launch(records.keep_guesses, grid, **inputs, **states, BLOCK=dot_size(_record_size(rule)))
    return y


def _may_have_long_spans(shape: StepShape) -> bool:
    """Only the shape can tell, since the same launches may be replayed for any other step that has it."""
    return shape.query_block > 1 and shape.tokens >= int(chunked.LEAST_CHUNKED.value)


def _grid(step: Step, rule: DeltaRule, *, strip: int, programs: int) -> tuple[int, int, int]:
    """Returns the numbers of strips, of heads, and of the lanes that spans.py describes."""
    strips = ceil_div(rule.value_dim, strip)
    lanes = min(len(step.spans), ceil_div(programs, strips * rule.value_heads))
    return strips, rule.value_heads, lanes


def _record_size(rule: DeltaRule) -> int:
    return round_up(rule.guess_size, ALIGNMENT)
