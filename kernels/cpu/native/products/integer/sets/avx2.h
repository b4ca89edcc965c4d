// The integer products of AVX2. portable.h documents each name.
#pragma once

#include <immintrin.h>

#include "../../../simd.h"
#include "byte_form.h"

constexpr int INTEGER_ROWS = 2;
constexpr bool SUMS_IN_HALVES = true;
constexpr ByteForm BYTE_FORM = ByteForm::COMPLEMENTED;

INLINE void add_narrow(IntVec& sums, IntVec weights, IntVec inputs) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
  sums = in_register((IntVec)_mm256_add_epi16((__m256i)sums, pairs));
}

INLINE IntVec whole_sums(IntVec sums) { return (IntVec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

// A pair of lifted weights' products would saturate. A complement is cheaper than a negation.
INLINE void add_bytes(IntVec& sums, IntVec weights, IntVec inputs) {
  const __m256i sizes = _mm256_abs_epi8((__m256i)inputs);
  const IntVec flipped = weights ^ (IntVec)((SignedBytes)inputs < 0);
  sums = in_register(sums + whole_sums((IntVec)_mm256_maddubs_epi16(sizes, (__m256i)flipped)));
}

INLINE IntVec look_up_bytes(IntVec table, IntVec places) {
  return (IntVec)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}
