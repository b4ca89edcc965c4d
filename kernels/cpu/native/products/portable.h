// The fallback for a processor that has no file of its own. It uses only the compiler's vector extensions.
#pragma once

#include "../simd.h"
#include "../storage_types.h"

// The vector registers that a tile may fill with its sums.
#if defined(__aarch64__)
constexpr int ACCUMULATORS = 24;
#else
constexpr int ACCUMULATORS = 8;
#endif

// sum += a * b
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum += a * b; }

// Sign-extends LANES bytes.
INLINE IntVec load_bytes(const void* from) {
  ByteVec bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, IntVec);
}

// Zero-extends LANES 16-bit values. Only this file needs it.
INLINE BitsVec load_shorts(const void* from) {
  ShortVec shorts;
  std::memcpy(&shorts, from, sizeof shorts);
  return __builtin_convertvector(shorts, BitsVec);
}

// Each `load` widens LANES values to float32.
INLINE Vec load(const BFloat* from) { return (Vec)(load_shorts(from) << 16); }

INLINE Vec load(const Half* from) {
  constexpr uint32_t SIGN = 0x8000;
  constexpr uint32_t HALF_INFINITY = 0x7c00;
  constexpr uint32_t FLOAT_INFINITY = 0x7f800000;
  constexpr int EXTRA_MANTISSA_BITS = 13;
  constexpr float BIAS_CHANGE = 0x1p112f;

  const BitsVec bits = load_shorts(from);
  const BitsVec magnitude = bits & (SIGN - 1);
  const BitsVec finite = (BitsVec)((Vec)(magnitude << EXTRA_MANTISSA_BITS) * BIAS_CHANGE);
  const BitsVec not_finite = (BitsVec)(magnitude >= HALF_INFINITY) & FLOAT_INFINITY;
  const BitsVec sign = (bits & SIGN) << 16;
  return (Vec)(finite | not_finite | sign);
}

INLINE Vec load(const Fp8* from) {
  const ShortVec extended = __builtin_convertvector(load_bytes(from), ShortVec);
  const ShortVec half_bits = (extended << FP8_TO_HALF_SHIFT) & FP8_TO_HALF_MASK;
  Half halves[LANES];
  std::memcpy(halves, &half_bits, sizeof half_bits);
  return load(halves) * FP8_OVER_HALF;
}

// The 16 numbers that 4-bit values stand for, held where they are quickest to look up.
struct Table {
  const float* numbers;
};

INLINE Table load_table(const float* numbers) { return {numbers}; }

// Only the low 4 bits of each place count.
INLINE Vec look_up(const Table& table, IntVec places) {
  Vec found;
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    found[lane] = table.numbers[places[lane] & 15];
  }
  return found;
}
