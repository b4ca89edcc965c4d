// Vectors of float32, at the width of the instruction set that this build is for.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

// With 12 of AVX2's 16 registers as accumulators, one of them spills and a third of the speed is lost.
// LORAKEET_WIDE gives any processor AVX-512's shapes, so that tests can run them anywhere.
#if defined(__AVX512F__) || defined(LORAKEET_WIDE)
constexpr int LANES = 16, ACCUMULATORS = 24;
#elif defined(__AVX2__)
constexpr int LANES = 8, ACCUMULATORS = 10;
#elif defined(__aarch64__)
constexpr int LANES = 4, ACCUMULATORS = 24;
#else
constexpr int LANES = 4, ACCUMULATORS = 8;
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

using Vec = float __attribute__((vector_size(4 * LANES)));
using LooseVec = float __attribute__((vector_size(4 * LANES), aligned(4)));
using IntVec = int32_t __attribute__((vector_size(4 * LANES)));
using BitsVec = uint32_t __attribute__((vector_size(4 * LANES)));
using ShortVec = uint16_t __attribute__((vector_size(2 * LANES)));

struct BFloat { uint16_t bits; };
struct Half { uint16_t bits; };
enum Dtype : int64_t { FLOAT32, FLOAT16, BFLOAT16, FP8, INT8, INT4 };

template <class Body>
INLINE void with_dtype(Dtype dtype, Body body) {
  if (dtype == FLOAT32) body(float{});
  else if (dtype == FLOAT16) body(Half{});
  else body(BFloat{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE void store(float* to, Vec value) { *(LooseVec*)to = value; }

// sum += a * b, in place. Left to itself, GCC moves sums between registers, and spills them.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__) && !defined(LORAKEET_WIDE)
  Vec result = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#else
  sum += a * b;
#endif
}

INLINE Vec load(const float* from) { return *(const LooseVec*)from; }

INLINE BitsVec load_shorts(const void* from) {
  ShortVec shorts;
  std::memcpy(&shorts, from, sizeof shorts);
  return __builtin_convertvector(shorts, BitsVec);
}

INLINE Vec load(const BFloat* from) {
#if defined(__AVX512F__)
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16);
#elif defined(__AVX2__) && !defined(LORAKEET_WIDE)
  // The broadcast is only a load, so widening costs one shuffle.
  const __m256i to_high_halves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9,
                                                  -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from)), to_high_halves);
#else
  return (Vec)(load_shorts(from) << 16);
#endif
}

INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return (Vec)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
#elif defined(__AVX2__) && !defined(LORAKEET_WIDE)
  return (Vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#else
  const BitsVec bits = load_shorts(from), magnitude = bits & 0x7fff;
  const BitsVec finite = (BitsVec)((Vec)(magnitude << 13) * 0x1p112f);
  return (Vec)(finite | ((BitsVec)(magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

// Each rounds to the nearest even value, as torch does.
INLINE void narrow(float value, float* to) { *to = value; }

INLINE void narrow(float value, BFloat* to) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(float value, Half* to) {
  const float size = std::fabs(value);
  const uint32_t rebased = std::bit_cast<uint32_t>(size) - (112u << 23);
  const uint32_t magnitude = size != size      ? 0x7e00
                             : size >= 65520   ? 0x7c00
                             : size < 0x1p-14f ? (uint32_t)std::nearbyint(size * 0x1p24f)
                                               : (rebased + 0xfff + (rebased >> 13 & 1)) >> 13;
  to->bits = (std::bit_cast<uint32_t>(value) >> 16 & 0x8000) | magnitude;
}

// The first `count` values, then zeros: reading on would mix in the next token's.
INLINE Vec load_some(const float* from, int64_t count) {
  if (count >= LANES) [[likely]] return load(from);
  float lanes[LANES];
  UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : 0;
  return load(lanes);
}

INLINE void store_some(float* to, Vec value, int64_t count) {
  if (count >= LANES) [[likely]] return store(to, value);
  float lanes[LANES];
  store(lanes, value);
  std::copy_n(lanes, count, to);
}

INLINE float sum_lanes(Vec value) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[LANES / 4];
  std::memcpy(quads, &value, sizeof value);
  UNROLL for (int i = 1; i < LANES / 4; i++) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

INLINE float max_lanes(Vec value) {
  float best = value[0];
  UNROLL for (int i = 1; i < LANES; i++) best = std::max(best, (float)value[i]);
  return best;
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, by Taylor's series. Exactly 0 below -87, so that masks work.
INLINE Vec exp(Vec x) {
  const Vec bounded = x > 88.0f ? splat(88) : x, shifted = bounded * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  const Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  return x < -87.0f ? Vec{} : series * (Vec)(((BitsVec)shifted + 127) << 23);
}

// Near 0 the formula in exp cancels, so Taylor's series serves there.
INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = series * square + term;
  return square < 0.0625f ? x * series : 1 - 2 / (exp(2 * x) + 1);
}

INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char*)from + at, 0, 2);
}
