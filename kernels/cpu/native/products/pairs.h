// Products that take two 16-bit terms of a sum at once, for a bfloat16 model. pairs.py describes the weights.
//
// A tile moves each pair about as the bits of one float. Only x86 has these products.
#pragma once

#include <immintrin.h>

#include "../threads.h"
#include "integer/dot_products.h"
#include "packed_weight.h"

// Panels are dealt out to PAIR_STREAMS runs of memory, so that each panel of a wide tile goes on in the next tile.
struct DealtPairs {
  const float* data;
  int64_t inputs;  // pairs
  int64_t stream_panels;
  Stream adapters;

  static constexpr int64_t stride = PANEL;

  const float* start(uint64_t panel) const {
    return data + (panel % PAIR_STREAMS * stream_panels + panel / PAIR_STREAMS) * inputs * stride;
  }

  Lookahead lookahead(int64_t panel, int64_t panels, int64_t passes) const {
    const Stream weights = weights_ahead(start(panel), start(panel + panels), stride * sizeof(float), passes);
    return {.weights = weights, .adapters = adapters, .panel_bytes = (start(1) - start(0)) * (int64_t)sizeof(float)};
  }
};

#if defined(__AVX512BF16__)

// Pairs of bfloat16.
struct PairWeight : DealtPairs {
  PairWeight(DealtPairs pairs, const float*) : DealtPairs(pairs) {}

  static constexpr int64_t spans() { return 1; }
  int64_t length(int64_t) const { return inputs; }
  const float* at(int64_t, int64_t panel) const { return start(panel); }

  static INLINE void add(Vec& sum, Vec a, Vec b) {
    sum = (Vec)in_register((IntVec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b));
  }

  static void round(const float* x, int64_t width, float* pairs) {
    for (int64_t column = 0; column < width; column += LANES) {
      const Vec values = load_some(x + column, width - column);
      const __m256bh rounded = _mm512_cvtneps_pbh((__m512)values);
      std::memcpy(pairs + column / 2, &rounded, sizeof rounded);
    }
  }
};

#else

// Pairs of 16-bit integers. Each chunk of a row, of weights or of inputs, has a step of its own.
struct PairWeight : DealtPairs {
  const float* scales;  // the weights' steps
  int64_t chunks;

  static constexpr const float* offsets = nullptr;
  static constexpr bool has_integer_sums = true;
  static constexpr int64_t CHUNK_PAIRS = CHUNK / 2;

  PairWeight(DealtPairs pairs, const float* steps)
      : DealtPairs(pairs), scales(steps), chunks(ceil_div(inputs, CHUNK_PAIRS)) {}

  int64_t spans() const { return chunks; }
  int64_t length(int64_t span) const { return std::min(CHUNK_PAIRS, inputs - span * CHUNK_PAIRS); }

  const float* at(int64_t span, int64_t panel) const {
    prefetch_line((const char*)(scales + (panel * chunks + span) * PANEL));  // It is needed at the span's end.
    return start(panel) + span * CHUNK_PAIRS * stride;
  }

  static INLINE void add(IntVec& sum, Vec a, Vec b) { add_short_pairs(sum, (IntVec)a, (IntVec)b); }

  // Writes the pairs, and after them each chunk's step.
  static void round(const float* x, int64_t width, float* pairs) {
    for (int64_t first = 0; first < width; first += CHUNK) {
      const int64_t count = std::min<int64_t>(CHUNK, width - first);
      const float step = step_for(x + first, count);
      const float inverse_step = 1 / step;
      int16_t rounded[CHUNK];
      for (int64_t i = 0; i < count; i += LANES) {
        const Vec shifted = load_some(x + first + i, count - i) * inverse_step + ROUNDER;
        const ShortVec shorts = __builtin_convertvector((BitsVec)shifted, ShortVec);
        std::memcpy(rounded + i, &shorts, sizeof shorts);
      }
      std::memcpy(pairs + first / 2, rounded, ceil_div(count, 2) * sizeof(float));
      pairs[ceil_div(width, 2) + first / CHUNK] = step;
    }
  }

  // The finest step at which the values fit 16 bits and their length is within LONGEST_CHUNK. A NaN gives a NaN.
  static float step_for(const float* x, int64_t count) {
    constexpr float SMALLEST_PEAK = 1e-30f;  // The inverse of its step is finite.
    Vec peaks = splat(SMALLEST_PEAK);
    for (int64_t i = 0; i < count; i += LANES) {
      const Vec values = load_some(x + i, count - i);
      peaks = larger(peaks, larger(values, -values));
    }
    const float peak = max_lanes(peaks);
    const float inverse_peak = 1 / peak;  // Dividing first keeps the squares from overflowing.
    Vec squares{};
    for (int64_t i = 0; i < count; i += LANES) {
      const Vec values = load_some(x + i, count - i) * inverse_peak;
      squares += values * values;
    }
    return peak * std::max(std::sqrt(sum_lanes(squares)) / LONGEST_CHUNK, 1.0f / INT16_MAX);
  }
};

#endif

// Returns x rounded to pairs. The result lasts until this thread's next call.
inline Matrix rounded_pairs(const LinearCall& call) {
  static thread_local Scratch<float> scratch;
  const int64_t tokens = *call.segments.token_count;
  const int64_t pairs = ceil_div(call.x.width, 2);
  const int64_t stride = odd_stride(pairs + ceil_div(call.x.width, CHUNK));
  const Matrix x{.data = scratch.get(tokens * stride), .stride = stride, .width = pairs};
  for_each_token(tokens, [&](int64_t token) {
    PairWeight::round(row_of(call.x, token), call.x.width, row_of(x, token));
  });
  return x;
}

inline PairWeight pair_weight(const LinearCall& call, Stream adapters) {
  const DealtPairs pairs{
      .data = static_cast<const float*>(call.weight),
      .inputs = ceil_div(call.x.width, 2),
      .stream_panels = ceil_div(call.y.width, PANEL * PAIR_STREAMS),
      .adapters = adapters,
  };
  return PairWeight(pairs, call.steps);
}
