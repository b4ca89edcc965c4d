// The integer products of AVX-512 VNNI. portable.h documents each name.
#pragma once

#include <immintrin.h>

#include "../../../simd.h"

constexpr int INTEGER_ROWS = 8;
constexpr bool SUMS_IN_HALVES = false;
constexpr bool LIFTS_BYTES = true;
constexpr bool PAIRS_SATURATE = false;

INLINE void add_bytes(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = in_register((IntVec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs));
}

INLINE void add_narrow(IntVec& sums, IntVec weights, IntVec inputs) { add_bytes(sums, weights, inputs); }

INLINE IntVec whole_sums(IntVec sums) { return sums; }

INLINE IntVec look_up_bytes(IntVec table, IntVec places) {
  return (IntVec)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
}

// Adds the dot product of each lane's two 16-bit integers. pairs.h uses it.
INLINE void add_short_pairs(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = in_register((IntVec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs));
}
