// The integer products of AVX-512BW. portable.h documents each name.
#pragma once

#include <immintrin.h>

#include "../../../simd.h"

constexpr int INTEGER_ROWS = 8;
constexpr bool SUMS_IN_HALVES = true;
constexpr bool LIFTS_BYTES = true;
constexpr bool PAIRS_SATURATE = true;

INLINE void add_narrow(IntVec& sums, IntVec weights, IntVec inputs) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
  sums = in_register((IntVec)_mm512_add_epi16((__m512i)sums, pairs));
}

INLINE IntVec whole_sums(IntVec sums) { return (IntVec)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

INLINE void add_bytes(IntVec& sums, IntVec weights, IntVec inputs) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
  sums = in_register(sums + whole_sums((IntVec)pairs));
}

INLINE IntVec look_up_bytes(IntVec table, IntVec places) {
  return (IntVec)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
}

// Adds the dot product of each lane's two 16-bit integers. pairs.h uses it.
INLINE void add_short_pairs(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = in_register(sums + (IntVec)_mm512_madd_epi16((__m512i)weights, (__m512i)inputs));
}
