// The products' instructions for AVX-512F. portable.h documents each name.
#pragma once

#include <immintrin.h>

#include "../simd.h"
#include "../storage_types.h"

constexpr int ACCUMULATORS = 24;

// The assembly keeps the sum in place. Left to itself, GCC moves sums between registers, and spills them.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
  Vec result = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
}

INLINE IntVec load_bytes(const void* from) {
  const __m128i bytes = _mm_loadu_si128((const __m128i*)from);
  return (IntVec)_mm512_cvtepi8_epi32(bytes);
}

INLINE Vec load(const BFloat* from) {
  const __m256i shorts = _mm256_loadu_si256((const __m256i*)from);
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(shorts), 16);
}

INLINE Vec load(const Half* from) {
  const __m256i halves = _mm256_loadu_si256((const __m256i*)from);
  return (Vec)_mm512_cvtph_ps(halves);
}

INLINE Vec load(const Fp8* from) {
  const ShortVec extended = __builtin_convertvector(load_bytes(from), ShortVec);
  const ShortVec half_bits = (extended << FP8_TO_HALF_SHIFT) & FP8_TO_HALF_MASK;
  Half halves[LANES];
  std::memcpy(halves, &half_bits, sizeof half_bits);
  return load(halves) * FP8_OVER_HALF;
}

struct Table {
  Vec numbers;
};

INLINE Table load_table(const float* numbers) { return {load(numbers)}; }

INLINE Vec look_up(const Table& table, IntVec places) {
  return (Vec)_mm512_permutexvar_ps((__m512i)places, (__m512)table.numbers);
}
