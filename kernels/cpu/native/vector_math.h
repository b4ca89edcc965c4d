// Elementary functions of every lane of a vector.
#pragma once

#include <cstddef>

#include "simd.h"

// Evaluates by Horner's rule. The highest power's coefficient comes first.
template <size_t COUNT>
INLINE Vec polynomial(Vec x, const float (&coefficients)[COUNT]) {
  Vec sum = splat(coefficients[0]);
  UNROLL for (size_t i = 1; i < COUNT; i++) {
    sum = sum * x + coefficients[i];
  }
  return sum;
}

// e^x = 2^n e^r, where n is whole and |r| <= ln(2) / 2. It is exactly 0 below LOWEST, so that masks work.
INLINE Vec exp(Vec x) {
  constexpr float LOWEST = -87;
  constexpr float HIGHEST = 88;
  constexpr float LOG2_E = 1.44269504f;
  constexpr float LN2_HIGH = 0.693359375f;  // It has so few bits that n times it is exact.
  constexpr float LN2_EXCESS = 2.12194440e-4f;
  constexpr int EXPONENT_BIAS = 127;
  constexpr int MANTISSA_BITS = 23;
  constexpr float TAYLOR[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};

  const Vec bounded = x > HIGHEST ? splat(HIGHEST) : x;
  const Vec n_in_low_bits = bounded * LOG2_E + ROUNDER;
  const Vec n = n_in_low_bits - ROUNDER;
  const Vec r = bounded - n * LN2_HIGH + n * LN2_EXCESS;
  const Vec e_to_r = polynomial(r, TAYLOR);
  const Vec two_to_n = (Vec)(((BitsVec)n_in_low_bits + EXPONENT_BIAS) << MANTISSA_BITS);
  return x < LOWEST ? Vec{} : e_to_r * two_to_n;
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

INLINE Vec silu(Vec x) { return x / (1 + exp(-x)); }

// Near 0 the formula in exp loses its digits to cancellation, so Taylor's series serves there.
INLINE Vec tanh(Vec x) {
  constexpr float SERIES_LIMIT = 0.25f;
  constexpr float TAYLOR[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};

  const Vec square = x * x;
  const Vec by_series = x * polynomial(square, TAYLOR);
  const Vec by_exp = 1 - 2 / (exp(2 * x) + 1);
  return square < SERIES_LIMIT * SERIES_LIMIT ? by_series : by_exp;
}
