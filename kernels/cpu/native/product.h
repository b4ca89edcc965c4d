// The two register tiles behind every matrix product. Each output is summed in an order that does not
// depend on its tile, so a token's result is the same, bit for bit, whatever else is in the batch.
#pragma once

#include <utility>

#include "narrow_types.h"

// A function of its own, with no calls in it, keeps its sums in registers.
#define TILE __attribute__((noinline, flatten))

constexpr int PANEL = 16, PANEL_VECS = PANEL / LANES;
constexpr int MAX_ROWS = std::min(6, ACCUMULATORS / PANEL_VECS);

// Few rows take more panels at once, which keeps the multipliers and the memory system busy.
constexpr int panels_for(int rows) { return std::bit_floor((unsigned)std::min(4, ACCUMULATORS / (rows * PANEL_VECS))); }

// Calls body.operator()<rows>() with `rows`, from 1 to MAX, as a constant.
template <int MAX, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == MAX) body.template operator()<MAX>();
  else if constexpr (MAX > 1) with_rows<MAX - 1>(rows, body);
}

// sums[r][c] += left(r) * right(c). The shorter side is held in registers while the other goes by.
template <int ROWS, int COLUMNS, class Left, class Right>
INLINE void outer_product(Vec (&sums)[ROWS][COLUMNS], Left left, Right right) {
  constexpr bool HOLD_LEFT = ROWS < COLUMNS;
  constexpr int HELD = std::min(ROWS, COLUMNS), PASSING = std::max(ROWS, COLUMNS);
  Vec held[HELD];
  UNROLL for (int h = 0; h < HELD; h++) held[h] = HOLD_LEFT ? left(h) : right(h);
  UNROLL for (int p = 0; p < PASSING; p++) {
    const Vec passing = HOLD_LEFT ? right(p) : left(p);
    UNROLL for (int h = 0; h < HELD; h++) add_product(sums[HOLD_LEFT ? h : p][HOLD_LEFT ? p : h], held[h], passing);
  }
}

// Memory to fetch while multiplying: `step` bytes further on for every two terms of the sum.
struct Stream {
  const char* at = nullptr;
  int64_t step = 0;
};

struct Lookahead {
  Stream weights, adapters;
  int64_t panel_bytes = 0;
};

// out[ROWS, PANELS * 16] = x · right. The sum runs over right's spans. In a span of length(span) terms,
// term k of a panel is 16 values at at(span, panel) + k * stride. A quantized matrix has scales for each span.
template <int ROWS, int PANELS, bool FETCH, class Right>
TILE void panel_tile(const float* x, int64_t x_stride, const Right& right, int64_t panel, float* out, int64_t out_stride,
                Lookahead& progress) {
  constexpr int VECS = PANELS * PANEL_VECS;
  constexpr bool SCALED = requires { right.scales; };
  const float* const x_start = x;
  Lookahead ahead = progress;
  bool adds = false;
  if constexpr (requires { right.adds_to_output; }) adds = right.adds_to_output;
  Vec sums[ROWS][VECS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < VECS; v++) sums[r][v] = adds ? load(out + r * out_stride + v * LANES) : Vec{};
  }
  for (int64_t span = 0; span < right.spans(); span++) {
    decltype(right.at(0, 0)) from[PANELS];
    UNROLL for (int p = 0; p < PANELS; p++) from[p] = right.at(span, panel + p);
    const auto add_term = [&]() __attribute__((always_inline)) {
      outer_product(
          sums, [&](int r) { return splat(x[r * x_stride]); },
          [&](int v) { return load_columns(from[v / PANEL_VECS], v % PANEL_VECS * LANES); });
      UNROLL for (int p = 0; p < PANELS; p++) from[p] += right.stride;
      x++;
    };
    int64_t left = right.length(span);
    for (; left >= 2; left -= 2) {
      if constexpr (FETCH) {
        UNROLL for (int p = 0; p < PANELS; p++) __builtin_prefetch(ahead.weights.at + p * ahead.panel_bytes, 0, 2);
        ahead.weights.at += ahead.weights.step;
        if constexpr (ROWS > 2) __builtin_prefetch(ahead.adapters.at, 0, 2), ahead.adapters.at += ahead.adapters.step;
      }
      add_term();
      add_term();
    }
    if (left) add_term();
    if constexpr (SCALED) {
      UNROLL for (int v = 0; v < VECS; v++) {
        const int64_t at = ((panel + v / PANEL_VECS) * right.spans() + span) * PANEL + v % PANEL_VECS * LANES;
        UNROLL for (int r = 0; r < ROWS; r++) {
          // With zero points, each row of x ends with minus its sum over each span.
          if (right.zeros) add_product(sums[r][v], load(right.zeros + at), splat(x_start[r * x_stride + right.inputs + span]));
          Vec total = span ? load(out + r * out_stride + v * LANES) : Vec{};
          add_product(total, sums[r][v], load(right.scales + at));
          store(out + r * out_stride + v * LANES, total);
          sums[r][v] = Vec{};
        }
      }
    }
  }
  if constexpr (FETCH) progress.weights.at = ahead.weights.at, progress.adapters.at = ahead.adapters.at;
  if constexpr (SCALED) return;
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < VECS; v++) store(out + r * out_stride + v * LANES, sums[r][v]);
  }
}

// out[rows, panels * 16] = x · right, for right's panels from `first` on.
template <class Right>
void panel_product(const float* x, int64_t x_stride, int64_t rows, const Right& right, int64_t first, int64_t panels,
                   float* out, int64_t out_stride) {
  constexpr bool FETCH = requires { right.lookahead(0, 0, 0); };
  const int64_t passes = ceil_div(rows, MAX_ROWS), shortest = rows / passes, taller = rows % passes;
  const int widest = panels_for(shortest + (taller > 0));
  for (int64_t done = 0; done < panels;) {
    const int width = panels - done >= widest ? widest : 1;
    Lookahead ahead;
    if constexpr (FETCH) ahead = right.lookahead(first + done, width, passes);
    for (int64_t pass = 0, row = 0; pass < passes; pass++) {
      const int height = shortest + (pass < taller);
      with_rows<MAX_ROWS>(height, [&]<int ROWS>() {
        const float* in = x + row * x_stride;
        float* to = out + row * out_stride + done * PANEL;
        if (constexpr int PANELS = panels_for(ROWS); width == PANELS) {
          panel_tile<ROWS, PANELS, FETCH>(in, x_stride, right, first + done, to, out_stride, ahead);
        } else {
          for (int p = 0; p < width; p++) {
            panel_tile<ROWS, 1, FETCH>(in, x_stride, right, first + done + p, to + p * PANEL, out_stride, ahead);
          }
        }
      });
      row += height;
    }
    done += width;
  }
}

// out[ROWS, COUNT] = scale * x · vectors^T. Each vector is padded with zeros to whole lanes.
template <int ROWS, int COUNT, class T>
TILE void dot_tile(const float* x, int64_t x_stride, int64_t width, const T* const* vectors, float scale, float* out,
              int64_t out_stride) {
  Vec sums[ROWS][COUNT];
  UNROLL for (int i = 0; i < ROWS * COUNT; i++) sums[i / COUNT][i % COUNT] = Vec{};
  int64_t k = 0;
  const auto weights = [&](int v) { return load(vectors[v] + k); };
  for (; k + LANES <= width; k += LANES) outer_product(sums, [&](int r) { return load(x + r * x_stride + k); }, weights);
  if (k < width) outer_product(sums, [&](int r) { return load_some(x + r * x_stride + k, width - k); }, weights);
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < COUNT; v++) out[r * out_stride + v] = scale * sum_lanes(sums[r][v]);
  }
}

template <class T>
void dot_product(const float* x, int64_t x_stride, int64_t rows, int64_t width, const T* const* vectors, int64_t count,
                 float scale, float* out, int64_t out_stride) {
  constexpr int TALLEST = std::min(6, ACCUMULATORS / 2);
  for (int64_t row = 0, passes = ceil_div(rows, TALLEST); row < rows; passes--) {
    const int height = ceil_div(rows - row, passes);
    with_rows<TALLEST>(height, [&]<int ROWS>() {
      constexpr int COUNT = std::bit_floor((unsigned)std::min(8, ACCUMULATORS / ROWS));
      const float* in = x + row * x_stride;
      float* to = out + row * out_stride;
      int64_t v = 0;
      for (; v + COUNT <= count; v += COUNT) {
        dot_tile<ROWS, COUNT>(in, x_stride, width, vectors + v, scale, to + v, out_stride);
      }
      for (; v < count; v++) dot_tile<ROWS, 1>(in, x_stride, width, vectors + v, scale, to + v, out_stride);
    });
    row += height;
  }
}
