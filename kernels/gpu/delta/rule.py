"""Launches the delta rule's kernels, in an order that lets no program read what another is writing."""

import torch
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.gpu.delta import chunked, records, recurrent
from lorakeet.kernels.gpu.launching import Launch, dot_size, pool_arguments
from lorakeet.kernels.interface import UNLIMITED, DeltaRule
from lorakeet.kernels.sizes import ceil_div, round_up
from lorakeet.kernels.step import Step

LEAST_CHUNKED = 16  # A span with fewer certain tokens goes token by token.
ALIGNMENT = 16  # Triton makes wide loads only where it knows that offsets are multiples of this.
OPERAND_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def state_shape(rule: DeltaRule) -> tuple[int, int]:
    """Each value head has its matrix [key_dim, value_dim], and then a record for each kept guess."""
    head_size = rule.key_dim * rule.value_dim + rule.draft_tokens * _record_size(rule)
    return rule.value_heads, round_up(head_size, ALIGNMENT)


def run(launch: Launch, qkv: Tensor, gates: Tensor, state: Tensor, rule: DeltaRule, step: Step) -> Tensor:
    tokens = len(qkv)
    heads = rule.value_heads
    y = qkv.new_empty((tokens, heads * rule.value_dim))
    queries = qkv.new_empty((tokens, heads, rule.key_dim), dtype=torch.float32)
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
        "row_table": step.page_table,
        "row_pages": step.page_table.shape[1],
        "HEAD_STRIDE": state.shape[2],
    }
    key_block = dot_size(rule.key_dim)

    launch(
        records.write_records,
        grid=(tokens, heads),
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        gates=gates,
        gates_stride=gates.stride(0),
        queries=queries,
        **inputs,
        decay_log=rule.decay_log,
        decay_module=rule.decay_module,
        step_bias=rule.step_bias,
        step_bias_module=rule.step_bias_module,
        slots=step.segments.slots,
        **pool_arguments(step.segments.pool),
        KEY_HEADS=rule.key_heads,
        QUERY_LENGTH=rule.key_dim**-0.5,
        BLOCK=dot_size(max(rule.key_dim, rule.value_dim)),
        num_warps=1,
    )

    least_chunked = UNLIMITED
    longest_possible_span = tokens - len(step.spans) + 1
    if longest_possible_span >= LEAST_CHUNKED:
        least_chunked = LEAST_CHUNKED
        chunk = chunked.CHUNK.value
        chunks = ceil_div(tokens, chunk)
        in_chunks = {
            **inputs,
            "queries": queries,
            "solvers": queries.new_empty((chunks, heads, chunk, chunk)),
            "scores": queries.new_empty((chunks, heads, chunk, chunk)),
            "KEY_BLOCK": key_block,
            "DTYPE": OPERAND_TYPES[qkv.dtype],
            "num_stages": 1,
        }
        launch(chunked.solve_chunks, grid=(chunks, heads), **in_chunks, rows=step.rows, token_count=tokens)
        grid = (len(step.spans), heads, ceil_div(rule.value_dim, chunked.STRIP.value))
        launch(chunked.scan_chunks, grid, **in_chunks, **states, y=y, least_chunked=least_chunked)

    launch(
        recurrent.scan_tokens,
        grid=(len(step.spans), heads, ceil_div(rule.value_dim, recurrent.STRIP.value)),
        **inputs,
        **states,
        queries=queries,
        y=y,
        least_chunked=least_chunked,
        KEY_BLOCK=key_block,
    )
    if rule.draft_tokens > 0:
        launch(records.keep_guesses, grid=(len(step.spans), heads), **inputs, **states, BLOCK=dot_size(rule.guess_size))
    return y


def _record_size(rule: DeltaRule) -> int:
    return round_up(rule.guess_size, ALIGNMENT)
