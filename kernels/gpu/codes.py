"""From the stored bytes of a quantized matrix to the numbers that they stand for, before any scale."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from lorakeet.kernels import quantized
from lorakeet.kernels.gpu.fp8 import from_fp8
from lorakeet.kernels.quantized import Code

FP8 = tl.constexpr(Code.FP8.value)
INT4 = tl.constexpr(Code.INT4.value)
TABLE4 = tl.constexpr(Code.TABLE4.value)

NIBBLE_BITS = tl.constexpr(quantized.NIBBLE_BITS)
LOW_NIBBLE = tl.constexpr(quantized.LOW_NIBBLE)
TABLE_LENGTH = tl.constexpr(quantized.TABLE_LENGTH)
NIBBLE_SIGN = tl.constexpr(8)

# The power of two from which a type's last bit counts 1, and the bits of that number.
BFLOAT16_BASE = tl.constexpr(128)
BFLOAT16_BASE_BITS = tl.constexpr(0x4300)
FLOAT16_BASE = tl.constexpr(1024)
FLOAT16_BASE_BITS = tl.constexpr(0x6400)


@triton.jit
def decode(bits: tl.tensor, table: tl.tensor, CODE: tl.constexpr, HIGH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Of a byte with two values, `HIGH` chooses the upper. All but a table's numbers are exact in `DTYPE`."""
    if CODE == FP8 and cuda_capability_geq(8, 9):
        # The direct conversion to bfloat16 takes a slow instruction for each value.
        numbers = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(DTYPE)
    elif CODE == FP8:
        numbers = from_fp8(bits).to(DTYPE)
    elif CODE == INT4:
        numbers = signed_nibbles(nibbles_of(bits, HIGH), DTYPE)
    elif CODE == TABLE4:
        numbers = look_up(nibbles_of(bits, HIGH), table, DTYPE)
    else:
        numbers = bits.to(DTYPE)
    return numbers


@triton.jit
def nibbles_of(bits: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    unsigned = bits.to(tl.uint8, bitcast=True)
    if HIGH:
        unsigned >>= NIBBLE_BITS
    return (unsigned & LOW_NIBBLE).to(tl.int16)


@triton.jit
def signed_nibbles(nibbles: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Puts each nibble in the last bits of a float, since converting an integer is a slow instruction."""
    if DTYPE.is_bf16():
        raised = (nibbles ^ (BFLOAT16_BASE_BITS + NIBBLE_SIGN)).to(tl.bfloat16, bitcast=True)
        numbers = raised - (BFLOAT16_BASE + NIBBLE_SIGN)
    else:
        raised = (nibbles ^ (FLOAT16_BASE_BITS + NIBBLE_SIGN)).to(tl.float16, bitcast=True)
        numbers = raised - (FLOAT16_BASE + NIBBLE_SIGN)
    return numbers.to(DTYPE)


@triton.jit
def look_up(places: tl.tensor, table: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A gather reads shared memory, where a load for each value would go through the cache."""
    numbers = tl.load(table + tl.arange(0, TABLE_LENGTH)).to(DTYPE)
    return tl.gather(numbers, places.to(tl.int32).ravel(), axis=0).reshape(places.shape)
