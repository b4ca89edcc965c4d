// The integer products of AVX-VNNI. portable.h documents each name.
#pragma once

#include <immintrin.h>

#include "../../../simd.h"

constexpr int INTEGER_ROWS = 3;
constexpr bool SUMS_IN_HALVES = false;
constexpr bool LIFTS_BYTES = true;
constexpr bool PAIRS_SATURATE = false;

INLINE void add_bytes(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = in_register((IntVec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs));
}

INLINE void add_narrow(IntVec& sums, IntVec weights, IntVec inputs) { add_bytes(sums, weights, inputs); }

INLINE IntVec whole_sums(IntVec sums) { return sums; }

INLINE IntVec look_up_bytes(IntVec table, IntVec places) {
  return (IntVec)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}

// Adds the dot product of each lane's two 16-bit integers. pairs.h uses it.
INLINE void add_short_pairs(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = in_register((IntVec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs));
}
