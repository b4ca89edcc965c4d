"""The product with a quantized matrix, and FP8 in integer arithmetic, which every GPU has."""

import triton
import triton.language as tl

from lorakeet.kernels.quantized import Code

FP8, INT4 = tl.constexpr(Code.FP8.value), tl.constexpr(Code.INT4.value)


@triton.jit
def from_fp8(bits: tl.tensor) -> tl.tensor:
    """Shifted by 7, the bits are those of a float16 that is 256 times smaller."""
    return ((bits.to(tl.int32) << 7) & 0xBF80).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest even value, and saturates."""
    size = tl.minimum(tl.abs(values), 448.0)
    rebased = size.to(tl.int32, bitcast=True) - (120 << 23)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    magnitude = tl.where(size < 0.015625, subnormal, (rebased + 0x7FFFF + ((rebased >> 20) & 1)) >> 20)
    return (magnitude - tl.where(values < 0, 128, 0)).to(tl.int8)


@triton.jit(do_not_specialize=["tokens"])
def product(
    x: tl.tensor,  # [tokens, COLUMNS]
    values: tl.tensor,  # [OUTPUTS, COLUMNS], or half as many rows for INT4
    scales: tl.tensor,  # [OUTPUTS, groups]
    zeros: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Grid: blocks of tokens, blocks of outputs. Values are exact in any 16-bit type, so scales come after the sum."""
    rows = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    outputs = (tl.program_id(1) * N + tl.arange(0, N)).to(tl.int64)
    groups: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    steps: tl.constexpr = (GROUP + K - 1) // K
    wanted, total = outputs < OUTPUTS, tl.zeros((M, N), tl.float32)
    stored = values + ((outputs // 2 if CODE == INT4 else outputs) * COLUMNS)[:, None]
    for step in range(groups * steps):
        group, within = step // steps, step % steps * K + tl.arange(0, K)[None, :]
        k = group * GROUP + within
        inside = (within < GROUP) & (k < COLUMNS)
        left = tl.load(x + rows * COLUMNS + k, (rows < tokens) & inside, other=0.0)
        bits = tl.load(stored + k, wanted[:, None] & inside, other=0)
        if CODE == FP8:
            right = from_fp8(bits)
        elif CODE == INT4:
            right = ((bits.to(tl.int32) << (28 - outputs % 2 * 4).to(tl.int32)[:, None]) >> 28).to(tl.float32)
        else:
            right = bits.to(tl.float32)
        if HAS_ZEROS:
            right -= tl.load(zeros + outputs * groups + group, wanted, other=0.0)[:, None]
        scale = tl.load(scales + outputs * groups + group, wanted, other=0.0)
        total += tl.dot(left, tl.trans(right.to(left.dtype)), input_precision="ieee") * scale[None, :]
    if HAS_BIAS:
        total += tl.load(bias + outputs, wanted, other=0.0).to(tl.float32)[None, :]
    tl.store(y + rows * OUTPUTS + outputs[None, :], total.to(y.dtype.element_ty), (rows < tokens) & wanted[None, :])
