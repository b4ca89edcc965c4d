// The types in which weights and the KV cache are stored, and how a float32 is rounded to each.
// Each instruction set widens them in its own way: see products/instruction_set.h.
#pragma once

#include <bit>
#include <cmath>

#include "arguments.h"
#include "common.h"

struct BFloat {
  uint16_t bits;
};

struct Half {
  uint16_t bits;
};

// A float8_e4m3fn.
struct Fp8 {
  int8_t bits;
};

// Two 4-bit values. A panel's first 8 columns are the low halves of 8 bytes, and its other columns the high halves.
struct Nibbles {
  int8_t bits;
};

// An Fp8's sign-extended bits, shifted and masked, are those of a Half that is FP8_OVER_HALF times smaller.
constexpr int FP8_TO_HALF_SHIFT = 7;
constexpr uint16_t FP8_TO_HALF_MASK = 0xbf80;
constexpr float FP8_OVER_HALF = 256;

// Calls `body` with a value of the C++ type that `dtype` names, which must be one of the three wide float types.
template <class Body>
INLINE void with_float_type(Dtype dtype, Body body) {
  if (dtype == FLOAT32) {
    body(float{});
  } else if (dtype == FLOAT16) {
    body(Half{});
  } else {
    body(BFloat{});
  }
}

constexpr int FLOAT_MANTISSA_BITS = 23;
constexpr uint32_t FLOAT_EXPONENT_BIAS = 127;

// Drops the low `count` bits, and rounds to the nearest even value, as torch does.
INLINE uint32_t round_off(uint32_t bits, int count) {
  const uint32_t just_under_half = (1u << (count - 1)) - 1;
  const uint32_t last_kept_bit = (bits >> count) & 1;
  return (bits + just_under_half + last_kept_bit) >> count;
}

// The bits of a positive `size` in a narrower float type, in which it must be a normal number.
INLINE uint32_t normal_bits(float size, uint32_t exponent_bias, int mantissa_bits) {
  const uint32_t bias_change = (FLOAT_EXPONENT_BIAS - exponent_bias) << FLOAT_MANTISSA_BITS;
  return round_off(std::bit_cast<uint32_t>(size) - bias_change, FLOAT_MANTISSA_BITS - mantissa_bits);
}

INLINE void narrow(float value, float* to) { *to = value; }

INLINE void narrow(float value, BFloat* to) {
  constexpr uint16_t NOT_A_NUMBER = 0x7fc0;
  to->bits = std::isnan(value) ? NOT_A_NUMBER : round_off(std::bit_cast<uint32_t>(value), 16);
}

INLINE void narrow(float value, Half* to) {
  constexpr uint32_t NOT_A_NUMBER = 0x7e00;
  constexpr uint32_t INFINITE = 0x7c00;
  constexpr float OVERFLOWS_FROM = 65520;
  constexpr float SMALLEST_NORMAL = 0x1p-14f;
  constexpr float SUBNORMAL_STEPS_IN_ONE = 0x1p24f;

  const float size = std::fabs(value);
  uint32_t magnitude;
  if (std::isnan(size)) {
    magnitude = NOT_A_NUMBER;
  } else if (size >= OVERFLOWS_FROM) {
    magnitude = INFINITE;
  } else if (size < SMALLEST_NORMAL) {
    magnitude = (uint32_t)std::nearbyint(size * SUBNORMAL_STEPS_IN_ONE);
  } else {
    magnitude = normal_bits(size, /*exponent_bias=*/15, /*mantissa_bits=*/10);
  }
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  to->bits = sign | magnitude;
}

// It saturates, because the type has no infinity.
INLINE void narrow(float value, Fp8* to) {
  constexpr float LARGEST = 448;
  constexpr float SMALLEST_NORMAL = 0x1p-6f;
  constexpr float ROUNDER = 0x1p14f;  // Adding it leaves the number of subnormal steps in a float's low bits.

  const float size = std::fabs(value) < LARGEST ? std::fabs(value) : LARGEST;
  uint32_t magnitude;
  if (size < SMALLEST_NORMAL) {
    magnitude = std::bit_cast<uint32_t>(size + ROUNDER) & 0xf;
  } else {
    magnitude = normal_bits(size, /*exponent_bias=*/7, /*mantissa_bits=*/3);
  }
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24) & 0x80;
  to->bits = sign | magnitude;
}
