"""Biases, penalties and bans in one launch, and masks in another, as reference.py defines them.

Tokens are counted afresh from a row's history at every draw, so a wrong guess or a preemption leaves nothing to undo.
"""

import triton
import triton.language as tl
from torch import Tensor, int32

from lorakeet.kernels import interface
from lorakeet.kernels.gpu.launching import Launch
from lorakeet.kernels.gpu.logits import BANNED, aligned
from lorakeet.kernels.interface import Adjustment, Adjustments, TokenMasks
from lorakeet.kernels.sizes import ceil_div

TOKEN_BLOCK = 1024  # listed or seen tokens that one program takes at a time
MASK_BLOCK = 512  # bytes of a mask that one program takes

EXTREME = tl.constexpr(interface.EXTREME)
LAST_RESORT = tl.constexpr(interface.LAST_RESORT)
BYTE_BITS = tl.constexpr(8)

# The columns of Adjustments.records.
RECORD_FIELDS = tl.constexpr(len(Adjustment._fields))
DRAW = tl.constexpr(Adjustment._fields.index("draw"))
ROW = tl.constexpr(Adjustment._fields.index("row"))
FIRST_SEEN = tl.constexpr(Adjustment._fields.index("first_seen"))
FIRST_OUTPUT = tl.constexpr(Adjustment._fields.index("first_output"))
END = tl.constexpr(Adjustment._fields.index("end"))
FIRST_LISTED = tl.constexpr(Adjustment._fields.index("first_listed"))
BIASED_COUNT = tl.constexpr(Adjustment._fields.index("biased"))
BANNED_COUNT = tl.constexpr(Adjustment._fields.index("banned"))

# The columns of Adjustments.penalties.
PENALTY_FIELDS = tl.constexpr(3)
REPETITION = tl.constexpr(0)
PRESENCE = tl.constexpr(1)
FREQUENCY = tl.constexpr(2)

# The columns of Adjustments.listed.
LISTED_FIELDS = tl.constexpr(2)
TOKEN = tl.constexpr(0)
BIAS = tl.constexpr(1)


def adjust(launch: Launch, logits: Tensor, adjustments: Adjustments) -> None:
    records = adjustments.records.shape[0]
    width = logits.shape[1]
    launch(
        adjust_logits,
        grid=(records,),
        all_logits=logits,
        records=adjustments.records,
        all_penalties=adjustments.penalties,
        all_listed=adjustments.listed,
        histories=adjustments.histories,
        all_counters=logits.new_empty((records, width), dtype=int32),
        width=width,
        logit_stride=logits.stride(0),
        history_stride=adjustments.histories.stride(0),
        BLOCK=TOKEN_BLOCK,
        num_warps=8,
        enable_fp_fusion=False,  # Each product is rounded, as it is on the other back ends.
    )


def mask(launch: Launch, logits: Tensor, masks: TokenMasks) -> Tensor:
    vocabulary = logits.shape[1]
    logits = aligned(logits)
    width = logits.shape[1]
    launch(
        mask_logits,
        grid=(masks.bits.shape[0], ceil_div(width, MASK_BLOCK * BYTE_BITS.value)),
        all_logits=logits,
        draws=masks.draws,
        all_bits=masks.bits,
        width=width,
        vocabulary=vocabulary,
        BLOCK=MASK_BLOCK,
        num_warps=8,
    )
    return logits


@triton.jit
def kept_finite(old: tl.tensor, new: tl.tensor) -> tl.tensor:
    """Returns the new logits within ±EXTREME. A token that was banned stays banned, and a NaN stays one."""
    new = tl.where(new > EXTREME, EXTREME, new)
    new = tl.where(new < -EXTREME, -EXTREME, new)
    return tl.where(old == BANNED, BANNED, new)


@triton.jit
def add_biases(logits: tl.tensor, listed: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        inside = places < count
        tokens = tl.load(listed + places * LISTED_FIELDS + TOKEN, inside, other=0)
        biases = tl.load(listed + places * LISTED_FIELDS + BIAS, inside, other=0).to(tl.float32, bitcast=True)
        values = tl.load(logits + tokens, inside, other=0.0)
        tl.store(logits + tokens, kept_finite(values, values + biases), inside)


@triton.jit
def ban(logits: tl.tensor, listed: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        inside = places < count
        tokens = tl.load(listed + places * LISTED_FIELDS + TOKEN, inside, other=0)
        tl.store(logits + tokens, BANNED, inside)


@triton.jit
def count_tokens(counters: tl.tensor, history: tl.tensor, record: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Sets the counter of each seen token to 1 more than its count in the output. No other counter is ever read."""
    end = tl.load(record + END)
    for first in range(tl.load(record + FIRST_SEEN), end, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        tokens = tl.load(history + positions, positions < end, other=0)
        tl.store(counters + tokens, 1, positions < end)
    tl.debug_barrier()
    for first in range(tl.load(record + FIRST_OUTPUT), end, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        tokens = tl.load(history + positions, positions < end, other=0)
        tl.atomic_add(counters + tokens, 1, positions < end, sem="relaxed")


@triton.jit
def penalize(
    logits: tl.tensor,
    counters: tl.tensor,
    history: tl.tensor,
    record: tl.tensor,
    penalties: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Of a token's occurrences, the first to take its counter applies the penalties. Any of them would do the same."""
    repetition = tl.load(penalties + REPETITION)
    presence = tl.load(penalties + PRESENCE)
    frequency = tl.load(penalties + FREQUENCY)
    end = tl.load(record + END)
    for first in range(tl.load(record + FIRST_SEEN), end, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        inside = positions < end
        tokens = tl.load(history + positions, inside, other=0)
        counts = tl.atomic_xchg(counters + tokens, 0, inside, sem="relaxed") - 1
        is_taken = inside & (counts >= 0)

        values = tl.load(logits + tokens, is_taken, other=0.0)
        repeated = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values = tl.where(repetition != 1, kept_finite(values, repeated), values)
        counted = values - presence - frequency * counts.to(tl.float32)
        values = tl.where(counts > 0, kept_finite(values, counted), values)
        tl.store(logits + tokens, values, is_taken)


@triton.jit(
    do_not_specialize=["width", "logit_stride", "history_stride"],
    do_not_specialize_on_alignment=["all_logits", "records", "all_penalties", "all_listed", "histories"],
)
def adjust_logits(
    all_logits: tl.tensor,
    records: tl.tensor,
    all_penalties: tl.tensor,
    all_listed: tl.tensor,
    histories: tl.tensor,
    all_counters: tl.tensor,
    width: tl.tensor,
    logit_stride: tl.tensor,
    history_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Touches only the tokens that change. Another thread may have a token in the next stage, hence the barriers.

    Grid: records.
    """
    index = tl.program_id(0)
    record = records + index * RECORD_FIELDS
    logits = all_logits + tl.load(record + DRAW).to(tl.int64) * logit_stride
    history = histories + tl.load(record + ROW).to(tl.int64) * history_stride
    counters = all_counters + index.to(tl.int64) * width
    listed = all_listed + tl.load(record + FIRST_LISTED).to(tl.int64) * LISTED_FIELDS
    biased = tl.load(record + BIASED_COUNT)

    add_biases(logits, listed, biased, BLOCK)
    count_tokens(counters, history, record, BLOCK)
    tl.debug_barrier()
    penalize(logits, counters, history, record, all_penalties + index * PENALTY_FIELDS, BLOCK)
    tl.debug_barrier()
    ban(logits, listed + biased * LISTED_FIELDS, tl.load(record + BANNED_COUNT), BLOCK)


@triton.jit(do_not_specialize=["draws", "all_bits", "vocabulary"])
def mask_logits(
    all_logits: tl.tensor,
    draws: tl.tensor,
    all_bits: tl.tensor,
    width: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: masks, blocks of a mask."""
    index = tl.program_id(0)
    logits = all_logits + tl.load(draws + index).to(tl.int64) * width
    mask_bytes = tl.cdiv(vocabulary, BYTE_BITS)
    bits = all_bits + index.to(tl.int64) * mask_bytes

    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    shifts = tl.arange(0, BYTE_BITS)[None, :]
    packed = tl.load(bits + places, places < mask_bytes, other=0).to(tl.int32)
    tokens = places * BYTE_BITS + shifts
    is_allowed = (((packed >> shifts) & 1) == 1) & (tokens < vocabulary)

    values = tl.load(logits + tokens, tokens < width, other=0.0)
    values = tl.where(values < LAST_RESORT, LAST_RESORT, values)
    # Adding the ban keeps a NaN, so that its row still fails.
    tl.store(logits + tokens, values + tl.where(is_allowed, 0.0, BANNED), tokens < width)
