// Values of one byte or less: quantized weights, and the FP8 cache.
#pragma once

#include "simd.h"

struct Fp8 { int8_t bits; };      // float8_e4m3fn
struct Nibbles { int8_t bits; };  // A panel's first 8 columns are the low halves of 8 bytes, and the rest the high.

INLINE IntVec load_bytes(const void* from) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from));
#elif defined(__AVX2__) && !defined(LORAKEET_WIDE)
  return (IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  using ByteVec = int8_t __attribute__((vector_size(LANES)));
  ByteVec bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, IntVec);
#endif
}

INLINE Vec load(const int8_t* from) { return __builtin_convertvector(load_bytes(from), Vec); }

// Shifted by 7, the bits are those of a float16 that is 256 times smaller.
INLINE Vec load(const Fp8* from) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(LORAKEET_WIDE)
  const ShortVec halves = (ShortVec)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)) << 7 & 0xbf80;
  return (Vec)_mm256_cvtph_ps((__m128i)halves) * 256;
#else
  const ShortVec halves = __builtin_convertvector(load_bytes(from), ShortVec) << 7 & 0xbf80;
  Half values[LANES];
  std::memcpy(values, &halves, sizeof halves);
  return load(values) * 256;
#endif
}

// Rounds to the nearest even value, and saturates.
INLINE void narrow(float value, Fp8* to) {
  const float size = std::fabs(value) < 448 ? std::fabs(value) : 448;
  const uint32_t rebased = std::bit_cast<uint32_t>(size) - (120u << 23);
  const uint32_t magnitude =
      size < 0x1p-6f ? std::bit_cast<uint32_t>(size + 0x1p14f) & 15 : (rebased + 0x7ffff + (rebased >> 20 & 1)) >> 20;
  to->bits = (std::bit_cast<uint32_t>(value) >> 24 & 0x80) | magnitude;
}

// Columns [column, column + LANES) of the 16 in one term of a panel.
template <class T>
INLINE Vec load_columns(const T* term, int column) { return load(term + column); }

INLINE Vec load_columns(const Nibbles* term, int column) {
  if constexpr (LANES <= 8) {
    const IntVec bytes = load_bytes(term + column % 8);
    return __builtin_convertvector(column < 8 ? (IntVec)((BitsVec)bytes << 28) >> 28 : bytes >> 4, Vec);
  } else {
    uint64_t twice[2];
    BitsVec shifts;
    std::memcpy(twice, term, 8), twice[1] = twice[0];
    UNROLL for (int lane = 0; lane < LANES; lane++) shifts[lane] = lane < 8 ? 28 : 24;
    return __builtin_convertvector((IntVec)((BitsVec)load_bytes(twice) << shifts) >> 28, Vec);
  }
}
