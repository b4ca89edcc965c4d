// The integer products of NEON with the dot product extension. portable.h documents each name.
#pragma once

#include <arm_neon.h>

#include "../../../simd.h"

constexpr int INTEGER_ROWS = 2;
constexpr bool SUMS_IN_HALVES = false;
constexpr bool LIFTS_BYTES = false;
constexpr bool PAIRS_SATURATE = false;

INLINE void add_bytes(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = in_register((IntVec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs));
}

INLINE void add_narrow(IntVec& sums, IntVec weights, IntVec inputs) { add_bytes(sums, weights, inputs); }

INLINE IntVec whole_sums(IntVec sums) { return sums; }

INLINE IntVec look_up_bytes(IntVec table, IntVec places) {
  return (IntVec)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)places);
}
