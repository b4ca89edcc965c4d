"""Converts to and from the bits of float8_e4m3fn in integer arithmetic, which every GPU has."""

import triton
import triton.language as tl

from lorakeet.kernels.quantized import FP8_MAX

LARGEST = tl.constexpr(FP8_MAX)
SMALLEST_NORMAL = tl.constexpr(2.0**-6)
SIGN_BIT = tl.constexpr(128)

# The sign-extended bits, shifted and masked, are those of a float16 that is FP8_OVER_HALF times smaller.
TO_HALF_SHIFT = tl.constexpr(7)
TO_HALF_MASK = tl.constexpr(0xBF80)
FP8_OVER_HALF = tl.constexpr(256)

# How a float32 differs: its exponent's bias is 127 for 7, and its mantissa has 23 bits for 3.
BIAS_CHANGE = tl.constexpr((127 - 7) << 23)
DROPPED_BITS = tl.constexpr(23 - 3)
JUST_UNDER_HALF = tl.constexpr(2 ** (DROPPED_BITS.value - 1) - 1)  # of the last bit that is kept
ROUNDER = tl.constexpr(2.0**14)  # Adding it leaves the number of subnormal steps in a float32's low bits.


@triton.jit
def from_fp8(bits: tl.tensor) -> tl.tensor:
    """Returns float32."""
    half_bits = ((bits.to(tl.int32) << TO_HALF_SHIFT) & TO_HALF_MASK).to(tl.uint16)
    return half_bits.to(tl.float16, bitcast=True).to(tl.float32) * FP8_OVER_HALF


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest even value, and saturates. Returns int8."""
    size = tl.minimum(tl.abs(values), LARGEST)
    subnormal = (size + ROUNDER).to(tl.int32, bitcast=True) & 0xF

    rebased = size.to(tl.int32, bitcast=True) - BIAS_CHANGE
    last_kept_bit = (rebased >> DROPPED_BITS) & 1
    normal = (rebased + JUST_UNDER_HALF + last_kept_bit) >> DROPPED_BITS

    magnitude = tl.where(size < SMALLEST_NORMAL, subnormal, normal)
    return (magnitude - tl.where(values < 0, SIGN_BIT, 0)).to(tl.int8)
