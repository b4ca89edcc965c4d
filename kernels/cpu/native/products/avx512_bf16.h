// The dot product of AVX-512 BF16, which takes two terms of a sum at once. Only its build has this file.
#pragma once

#include <immintrin.h>

#include "../simd.h"
#include "../storage_types.h"

// Each lane of `a` and `b` has the bits of a BFloatPair.
INLINE void add_pair_product(Vec& sum, Vec a, Vec b) {
  sum = (Vec)in_register((IntVec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b));
}

INLINE Vec load(const BFloatPair* from) {
  Vec pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  return pairs;
}
