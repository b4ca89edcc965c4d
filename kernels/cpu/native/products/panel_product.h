// The product of activations and a matrix that is laid out in panels of PANEL columns.
//
// The right-hand matrix is a weight, a LoRA's B, or pages of keys or values. Its class says where its values are.
// The terms of the sum come in spans, such as one page of values or one group of quantized columns:
//
//   spans()          the number of spans
//   length(span)     the number of terms in a span
//   at(span, panel)  the address of the PANEL values of a span's first term
//   stride           the distance from each term to the next
//
// The concepts below name what else the class may have.
#pragma once

#include <type_traits>

#include "../cache_lines.h"
#include "tile.h"

// If `adds_to_output` is true, the product is added to what the output holds.
template <class Right>
concept MayAdd = requires(const Right& right) { right.adds_to_output; };

// Each span has `scales`, and `offsets` unless that is null.
template <class Right>
concept Quantized = requires(const Right& right) { right.scales; };

// The sums are integers, and each row of x ends with its own scale for each span.
template <class Right>
concept IntegerSums = Right::has_integer_sums;

// The values are places in `table`, which has the 16 numbers that they stand for.
template <class Right>
concept Tabled = requires(const Right& right) { right.table; };

// `add(sum, a, b)` takes the place of add_product.
template <class Right>
concept OwnProduct = requires { Right::add; };

// `lookahead(panel, panels, passes)` says what to fetch while those panels are multiplied.
template <class Right>
concept Prefetched = requires(const Right& right) { right.lookahead(0, 0, 0); };

constexpr int PANEL_VECS = PANEL / LANES;
constexpr int MAX_ROWS = std::min(TALLEST_TILE, ACCUMULATORS / PANEL_VECS);

// The number of panels in a tile. Few rows take more panels, which keeps the multipliers and the memory system busy.
constexpr int panels_for(int rows) {
  constexpr int MOST = 4;
  return std::bit_floor((unsigned)std::min(MOST, ACCUMULATORS / (rows * PANEL_VECS)));
}

// Each stream moves on by one step for every two terms of the sum.
struct Lookahead {
  Stream weights;
  Stream adapters;
  int64_t panel_bytes = 0;
};

// Fetches what is due for two terms of a tile.
template <int ROWS, int PANELS, int TERM_BYTES>
INLINE void fetch_next(Lookahead& ahead) {
  UNROLL for (int p = 0; p < PANELS; p++) {
    prefetch_line(ahead.weights.at + p * ahead.panel_bytes);
    if constexpr (TERM_BYTES == CACHE_LINE && PANELS > 1) {
      prefetch_line(ahead.weights.at + p * ahead.panel_bytes + CACHE_LINE);
    }
  }
  ahead.weights.at += ahead.weights.step;
  if constexpr (ROWS > 2) {
    prefetch_line(ahead.adapters.at);
    ahead.adapters.at += ahead.adapters.step;
  }
}

// Scales one span's sums, adds them to the output of the earlier spans, and clears them for the next span.
template <class Sum, int ROWS, int VECS, Quantized Right>
INLINE void flush_scaled(Sum (&sums)[ROWS][VECS], const float* x, int64_t x_stride, const Right& right, int64_t panel,
                         int64_t span, float* out, int64_t out_stride) {
  UNROLL for (int v = 0; v < VECS; v++) {
    const int64_t own_panel = panel + v / PANEL_VECS;
    const int64_t scale_index = (own_panel * right.spans() + span) * PANEL + v % PANEL_VECS * LANES;
    UNROLL for (int r = 0; r < ROWS; r++) {
      Vec sum = __builtin_convertvector(sums[r][v], Vec);
      if constexpr (IntegerSums<Right>) {
        sum *= x[r * x_stride + right.inputs + span];
      }
      float* to = out + r * out_stride + v * LANES;
      Vec total = span != 0 ? load(to) : Vec{};
      add_product(total, sum, load(right.scales + scale_index));
      if (right.offsets) {
        // With offsets, each row of x ends with its sum over each span.
        const float input_sum = x[r * x_stride + right.inputs + span];
        add_product(total, load(right.offsets + scale_index), splat(input_sum));
      }
      store(to, total);
      sums[r][v] = Sum{};
    }
  }
}

// out[ROWS, PANELS * PANEL] = x · right, for right's panels from `panel` on.
template <int ROWS, int PANELS, class Right>
TILE_FUNCTION void panel_tile(const float* x, int64_t x_stride, const Right& right, int64_t panel, float* out,
                              int64_t out_stride, Lookahead& progress) {
  constexpr int VECS = PANELS * PANEL_VECS;
  const float* x_column = x;
  Lookahead ahead = progress;  // A copy can stay in registers.

  bool adds = false;
  if constexpr (MayAdd<Right>) {
    adds = right.adds_to_output;
  }
  [[maybe_unused]] Table table;
  if constexpr (Tabled<Right>) {
    table = load_table(right.table);
  }
  using Sum = std::conditional_t<IntegerSums<Right>, IntVec, Vec>;
  Sum sums[ROWS][VECS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < VECS; v++) {
      sums[r][v] = adds ? (Sum)load(out + r * out_stride + v * LANES) : Sum{};
    }
  }

  for (int64_t span = 0; span < right.spans(); span++) {
    decltype(right.at(0, 0)) terms[PANELS];
    UNROLL for (int p = 0; p < PANELS; p++) {
      terms[p] = right.at(span, panel + p);
    }
    const auto add_term = [&]() ALWAYS_INLINE {
      const auto inputs = [&](int r) { return splat(x_column[r * x_stride]); };
      const auto weights = [&](int v) {
        const auto term = terms[v / PANEL_VECS];
        const int column = v % PANEL_VECS * LANES;
        if constexpr (Tabled<Right>) {
          return look_up_columns(term, column, table);
        } else {
          return load_columns(term, column);
        }
      };
      if constexpr (OwnProduct<Right>) {
        outer_product<Right::add>(sums, inputs, weights);
      } else {
        outer_product(sums, inputs, weights);
      }
      UNROLL for (int p = 0; p < PANELS; p++) {
        terms[p] += right.stride;
      }
      x_column++;
    };

    int64_t terms_left = right.length(span);
    for (; terms_left >= 2; terms_left -= 2) {
      if constexpr (Prefetched<Right>) {
        fetch_next<ROWS, PANELS, Right::stride * sizeof(*terms[0])>(ahead);
      }
      add_term();
      add_term();
    }
    if (terms_left) {
      add_term();
    }
    if constexpr (Quantized<Right>) {
      flush_scaled(sums, x, x_stride, right, panel, span, out, out_stride);
    }
  }

  if constexpr (Prefetched<Right>) {
    progress.weights.at = ahead.weights.at;
    progress.adapters.at = ahead.adapters.at;
  }
  if constexpr (!Quantized<Right>) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < VECS; v++) {
        store(out + r * out_stride + v * LANES, sums[r][v]);
      }
    }
  }
}

// out[rows, panels * PANEL] = x · right, for right's panels from `first` on.
// A few panels at a time are multiplied by all the rows, in passes of nearly equal height.
template <class Right>
void panel_product(const float* x, int64_t x_stride, int64_t rows, const Right& right, int64_t first, int64_t panels,
                   float* out, int64_t out_stride) {
  const int64_t passes = ceil_div(rows, MAX_ROWS);
  const int64_t shortest = rows / passes;
  const int64_t taller_passes = rows % passes;
  const int64_t tallest = taller_passes > 0 ? shortest + 1 : shortest;
  const int widest = panels_for(tallest);

  int64_t done = 0;
  while (done < panels) {
    const int64_t panel = first + done;
    const int width = panels - done >= widest ? widest : 1;
    Lookahead ahead;
    if constexpr (Prefetched<Right>) {
      ahead = right.lookahead(panel, width, passes);
    }
    int64_t row = 0;
    for (int64_t pass = 0; pass < passes; pass++) {
      const int height = pass < taller_passes ? shortest + 1 : shortest;
      with_rows<MAX_ROWS>(height, [&]<int ROWS>() {
        constexpr int PANELS = panels_for(ROWS);
        const float* in = x + row * x_stride;
        float* to = out + row * out_stride + done * PANEL;
        if (width == PANELS) {
          panel_tile<ROWS, PANELS>(in, x_stride, right, panel, to, out_stride, ahead);
        } else {
          for (int p = 0; p < width; p++) {
            panel_tile<ROWS, 1>(in, x_stride, right, panel + p, to + p * PANEL, out_stride, ahead);
          }
        }
      });
      row += height;
    }
    done += width;
  }
}
