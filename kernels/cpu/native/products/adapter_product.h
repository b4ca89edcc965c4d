// The adapters' share of a linear layer: the shrink by A, the expand by B, and then whatever else an adapter has.
#pragma once

#include "../adapter.h"
#include "dot_product.h"
#include "panel_product.h"

constexpr int64_t VECTOR_GROUP = 16;  // adapter vectors that are read together

// One adapter's work for one tile of tokens, on one module of the layer.
struct Update {
  TokenTile tile;
  Entry entry;
  int64_t column;  // where the module starts in the output
  int64_t width;
  float* shrunk = nullptr;    // [tokens, rank]
  float* expanded = nullptr;  // [tokens, padded_width], for an expand that runs before the base product is done

  int64_t padded_width() const { return round_up(width, PANEL); }
};

// Some rows of B, as a right-hand side of panel_product. Each is a span of one term.
template <class T>
struct RankVectors {
  const T* const* vectors;
  int64_t count;
  bool adds_to_output;

  static constexpr int64_t stride = 0;

  int64_t spans() const { return count; }
  static constexpr int64_t length(int64_t) { return 1; }
  const T* at(int64_t span, int64_t panel) const { return vectors[span] + panel * PANEL; }
};

// Computes an Update. Each method covers ranks or columns [begin, end). A first column must start a line.
template <class T>
class Updater {
 public:
  Updater(const LinearCall& call, const Update& update)
      : call_(call),
        update_(update),
        tile_(update.tile),
        entry_(update.entry),
        adapter_(call.segments.pool, tile_.slot) {}

  // shrunk = scale * x · A^T
  void shrink(int64_t begin, int64_t end) const {
    project(entry_.a, begin, end, entry_.scale, update_.shrunk + begin, entry_.rank);
  }

  // out = shrunk · B. It is summed apart from the layer's output, so that it rounds alike whenever it runs.
  void expand(int64_t begin, int64_t end, float* out, int64_t out_stride) const {
    const int64_t vector_lines = ceil_div(update_.width, LINE);
    const int64_t wanted_lines = ceil_div(end - begin, LINE);
    const int64_t panels = ceil_div(end - begin, PANEL);
    for (int64_t rank = 0; rank < entry_.rank; rank += VECTOR_GROUP) {
      const int64_t count = std::min(VECTOR_GROUP, entry_.rank - rank);
      const int64_t address = entry_.b + rank * vector_lines + begin / LINE;
      const T* vectors[VECTOR_GROUP];
      adapter_.find_runs(address, vector_lines, wanted_lines, count, vectors);
      const RankVectors<T> b{.vectors = vectors, .count = count, .adds_to_output = rank > 0};
      panel_product(update_.shrunk + rank, entry_.rank, tile_.tokens, b, 0, panels, out, out_stride);
    }
  }

  // Applies the whole update to the layer's output. The base product and the shrink must be done.
  void finish(int64_t begin, int64_t end) const {
    if (update_.expanded) {
      add(begin, end, update_.expanded + begin, update_.padded_width());
    }
    alignas(CACHE_LINE) float sums[TILE_TOKENS * PIECE];
    for (int64_t from = begin; from < end; from += PIECE) {
      const int64_t to = std::min(end, from + PIECE);
      if (entry_.rank && !update_.expanded) {
        prefetch_output(from, to);
        expand(from, to, sums, PIECE);
        add(from, to, sums, PIECE);
      }
      if (entry_.dense) {
        project(entry_.dense, from, to, /*scale=*/1, sums, PIECE);
        add(from, to, sums, PIECE);
      }
    }
    const int64_t gain = entry_.gain;
    if (gain) {
      revise(begin, end, [&](Vec y, int64_t, int64_t column) { return y + y * adapter_.values(gain, column); });
    }
    const int64_t shift = entry_.shift;
    if (shift) {
      revise(begin, end, [&](Vec y, int64_t, int64_t column) { return y + adapter_.values(shift, column); });
    }
  }

 private:
  static constexpr int64_t PIECE = 4 * LINE;  // columns whose sums are kept on the stack at once

  float* output(int64_t token) const { return row_of(call_.y, tile_.first + token) + update_.column; }

  INLINE void prefetch_output(int64_t begin, int64_t end) const {
    for (int64_t token = 0; token < tile_.tokens; token++) {
      prefetch(output(token) + begin, (end - begin) * sizeof(float));
    }
  }

  // out[tokens, end - begin] = scale * x · (vectors [begin, end) of the matrix at `address`)^T
  void project(int64_t address, int64_t begin, int64_t end, float scale, float* out, int64_t out_stride) const {
    const Matrix& x = call_.x;
    const int64_t vector_lines = ceil_div(x.width, LINE);
    for (int64_t first = begin; first < end; first += VECTOR_GROUP) {
      const int64_t count = std::min(VECTOR_GROUP, end - first);
      const T* vectors[VECTOR_GROUP];
      adapter_.find_runs(address + first * vector_lines, vector_lines, vector_lines, count, vectors);
      float* to = out + first - begin;
      dot_product(row_of(x, tile_.first), x.stride, tile_.tokens, x.width, vectors, count, scale, to, out_stride);
    }
  }

  // Replaces each vector y of the output by change(y, token, column).
  template <class Change>
  void revise(int64_t begin, int64_t end, Change change) const {
    for (int64_t token = 0; token < tile_.tokens; token++) {
      float* y = output(token);
      int64_t column = begin;
      for (; column + LANES <= end; column += LANES) {
        store(y + column, change(load(y + column), token, column));
      }
      if (column < end) {
        const int64_t rest = end - column;
        store_some(y + column, change(load_some(y + column, rest), token, column), rest);
      }
    }
  }

  // Adds values[tokens, end - begin] to the output.
  void add(int64_t begin, int64_t end, const float* values, int64_t stride) const {
    const auto plus_values = [=](Vec y, int64_t token, int64_t column) {
      return y + load(values + token * stride + column - begin);
    };
    revise(begin, end, plus_values);
  }

  const LinearCall& call_;
  const Update& update_;
  const TokenTile& tile_;
  const Entry& entry_;
  const Adapter<T> adapter_;
};
