// Vectors of float32, at the width of the instruction set that this build is for.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "common.h"

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

// A cast between two of these types of one size keeps the bits.
using Vec = float __attribute__((vector_size(4 * LANES)));
using UnalignedVec = float __attribute__((vector_size(4 * LANES), aligned(4)));
using IntVec = int32_t __attribute__((vector_size(4 * LANES)));
using BitsVec = uint32_t __attribute__((vector_size(4 * LANES)));
using ShortVec = uint16_t __attribute__((vector_size(2 * LANES)));
using ByteVec = int8_t __attribute__((vector_size(LANES)));
using SignedBytes = int8_t __attribute__((vector_size(4 * LANES)));

// Adding it to a small float leaves the nearest integer in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// `value` in every lane. No arithmetic touches it, so it may hold the bits of a pair of integers.
INLINE Vec splat(float value) {
  return [&]<size_t... LANE>(std::index_sequence<LANE...>) ALWAYS_INLINE {
    return Vec{((void)LANE, value)...};
  }(std::make_index_sequence<LANES>());
}

INLINE IntVec splat_integer(int32_t value) { return value + IntVec{}; }

// Makes the compiler compute `value` here. Left to itself, GCC reorders a tile's integer sums, and spills them.
INLINE IntVec in_register(IntVec value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#elif defined(__x86_64__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

INLINE Vec load(const float* from) { return *(const UnalignedVec*)from; }

INLINE void store(float* to, Vec value) { *(UnalignedVec*)to = value; }

// Loads at most `count` values, then zeros: reading on would mix in the next token's values.
INLINE Vec load_some(const float* from, int64_t count) {
  if (count >= LANES) [[likely]] {
    return load(from);
  }
  float lanes[LANES];
  UNROLL for (int i = 0; i < LANES; i++) {
    lanes[i] = i < count ? from[i] : 0;
  }
  return load(lanes);
}

// Stores at most `count` values.
INLINE void store_some(float* to, Vec value, int64_t count) {
  if (count >= LANES) [[likely]] {
    store(to, value);
    return;
  }
  float lanes[LANES];
  store(lanes, value);
  std::copy_n(lanes, count, to);
}

// The low byte of each lane.
INLINE ByteVec low_bytes(IntVec value) { return __builtin_convertvector(value, ByteVec); }

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

INLINE float sum_lanes(Vec value) {
  using Quad = float __attribute__((vector_size(4 * sizeof(float))));
  Quad quads[LANES / 4];
  std::memcpy(quads, &value, sizeof value);
  Quad sum = quads[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) {
    sum += quads[i];
  }
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float max_lanes(Vec value) {
  float best = value[0];
  UNROLL for (int i = 1; i < LANES; i++) {
    best = std::max(best, (float)value[i]);
  }
  return best;
}
