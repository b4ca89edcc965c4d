// The integer products of AVX2. portable.h documents each name.
#pragma once

#include <immintrin.h>

#include "../../../simd.h"

constexpr int INTEGER_ROWS = 2;
constexpr bool SUMS_IN_HALVES = true;
constexpr bool LIFTS_BYTES = true;
constexpr bool PAIRS_SATURATE = true;

INLINE void add_narrow(IntVec& sums, IntVec weights, IntVec inputs) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
  sums = in_register((IntVec)_mm256_add_epi16((__m256i)sums, pairs));
}

INLINE IntVec whole_sums(IntVec sums) { return (IntVec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE void add_bytes(IntVec& sums, IntVec weights, IntVec inputs) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
  sums = in_register(sums + whole_sums((IntVec)pairs));
}

INLINE IntVec look_up_bytes(IntVec table, IntVec places) {
  return (IntVec)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}

// Adds the dot product of each lane's two 16-bit integers. pairs.h uses it.
INLINE void add_short_pairs(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = in_register(sums + (IntVec)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs));
}
