// The products' instructions for AVX2 with FMA and F16C. portable.h documents each name.
#pragma once

#include <immintrin.h>

#include "../simd.h"
#include "../storage_types.h"

// With 12 of the 16 registers as accumulators, one of them spills and a third of the speed is lost.
constexpr int ACCUMULATORS = 10;

// The assembly keeps the sum in place. Left to itself, GCC moves sums between registers, and spills them.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
  Vec result = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
}

INLINE IntVec load_bytes(const void* from) {
  const __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
  return (IntVec)_mm256_cvtepi8_epi32(bytes);
}

// The broadcast is only a load, so widening costs one shuffle.
INLINE Vec load(const BFloat* from) {
  constexpr char Z = -1;  // selects a zero byte
  const __m256i to_high_halves = _mm256_setr_epi8(Z, Z, 0, 1, Z, Z, 2, 3, Z, Z, 4, 5, Z, Z, 6, 7,  //
                                                  Z, Z, 8, 9, Z, Z, 10, 11, Z, Z, 12, 13, Z, Z, 14, 15);
  const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from));
  return (Vec)_mm256_shuffle_epi8(twice, to_high_halves);
}

INLINE Vec load(const Half* from) {
  const __m128i halves = _mm_loadu_si128((const __m128i*)from);
  return (Vec)_mm256_cvtph_ps(halves);
}

INLINE Vec load(const Fp8* from) {
  const ShortVec extended = (ShortVec)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
  const ShortVec halves = (extended << FP8_TO_HALF_SHIFT) & FP8_TO_HALF_MASK;
  return (Vec)_mm256_cvtph_ps((__m128i)halves) * FP8_OVER_HALF;
}

struct Table {
  Vec first_half;
  Vec second_half;
};

INLINE Table load_table(const float* numbers) { return {load(numbers), load(numbers + LANES)}; }

// A permute reads the low 3 bits of a place. The fourth, as a sign bit, picks one of the two halves.
INLINE Vec look_up(const Table& table, IntVec places) {
  constexpr int FOURTH_BIT_TO_SIGN = 28;
  const __m256 first = _mm256_permutevar8x32_ps((__m256)table.first_half, (__m256i)places);
  const __m256 second = _mm256_permutevar8x32_ps((__m256)table.second_half, (__m256i)places);
  const __m256 is_second = (__m256)((BitsVec)places << FOURTH_BIT_TO_SIGN);
  return (Vec)_mm256_blendv_ps(first, second, is_second);
}
