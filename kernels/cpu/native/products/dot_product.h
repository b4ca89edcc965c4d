// The product of activations and separate vectors, such as the rows of a LoRA's A.
#pragma once

#include "tile.h"

// out[ROWS, COUNT] = scale * x · vectors^T. Each vector is padded with zeros to whole lanes.
template <int ROWS, int COUNT, class T>
TILE_FUNCTION void dot_tile(const float* x, int64_t x_stride, int64_t width, const T* const* vectors, float scale,
                            float* out, int64_t out_stride) {
  Vec sums[ROWS][COUNT];
  UNROLL for (int i = 0; i < ROWS * COUNT; i++) {
    sums[i / COUNT][i % COUNT] = Vec{};
  }

  int64_t k = 0;
  const auto inputs = [&](int r) { return load(x + r * x_stride + k); };
  const auto last_inputs = [&](int r) { return load_some(x + r * x_stride + k, width - k); };
  const auto weights = [&](int v) { return load(vectors[v] + k); };
  for (; k + LANES <= width; k += LANES) {
    outer_product(sums, inputs, weights);
  }
  if (k < width) {
    outer_product(sums, last_inputs, weights);
  }

  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < COUNT; v++) {
      out[r * out_stride + v] = scale * sum_lanes(sums[r][v]);
    }
  }
}

// The number of vectors in a tile of `rows` rows.
constexpr int vectors_for(int rows) {
  constexpr int MOST = 8;
  return std::bit_floor((unsigned)std::min(MOST, ACCUMULATORS / rows));
}

// out[rows, count] = scale * x · vectors^T, in passes of nearly equal height.
template <class T>
void dot_product(const float* x, int64_t x_stride, int64_t rows, int64_t width, const T* const* vectors, int64_t count,
                 float scale, float* out, int64_t out_stride) {
  constexpr int TALLEST = std::min(TALLEST_TILE, ACCUMULATORS / 2);
  int64_t passes_left = ceil_div(rows, TALLEST);
  int64_t row = 0;
  while (row < rows) {
    const int height = ceil_div(rows - row, passes_left);
    with_rows<TALLEST>(height, [&]<int ROWS>() {
      constexpr int COUNT = vectors_for(ROWS);
      const float* in = x + row * x_stride;
      float* to = out + row * out_stride;
      int64_t v = 0;
      for (; v + COUNT <= count; v += COUNT) {
        dot_tile<ROWS, COUNT>(in, x_stride, width, vectors + v, scale, to + v, out_stride);
      }
      for (; v < count; v++) {
        dot_tile<ROWS, 1>(in, x_stride, width, vectors + v, scale, to + v, out_stride);
      }
    });
    row += height;
    passes_left--;
  }
}
