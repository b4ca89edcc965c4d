// The adapters' share of a linear layer: shrink, expand, and then whatever else an adapter has.
#pragma once

#include "adapter.h"
#include "product.h"

constexpr int64_t VECTOR_GROUP = 16;  // adapter vectors that are read together

// One tile of tokens on one part of the layer.
struct Update {
  Tile tile;
  Entry entry;
  int64_t column, width;  // the part's place in the output
  float* shrunk;          // [tokens, rank]
  float* expanded;        // [tokens, width padded to panels], for an expand that runs before the base product is done

  int64_t padded_width() const { return round_up(width, PANEL); }
};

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

// Each method covers ranks or columns [begin, end), where `begin` is on a line.
template <class T>
class Updater {
 public:
  Updater(const LinearCall& call, const Update& update)
      : call_(call), update_(update), tile_(update.tile), entry_(update.entry), adapter_(call.segments, tile_.slot) {}

  void shrink(int64_t begin, int64_t end) const {
    project(entry_.a, begin, end, entry_.scale, update_.shrunk + begin, entry_.rank);
  }

  // It is summed apart from the output, so that it rounds alike whenever it runs.
  void expand(int64_t begin, int64_t end, float* out, int64_t out_stride) const {
    const int64_t stride = ceil_div(update_.width, LINE), panels = ceil_div(end - begin, PANEL);
    for (int64_t rank = 0; rank < entry_.rank; rank += VECTOR_GROUP) {
      const T* vectors[VECTOR_GROUP];
      const RankVectors<T> b{vectors, std::min(VECTOR_GROUP, entry_.rank - rank), rank > 0};
      adapter_.runs(entry_.b + rank * stride + begin / LINE, stride, ceil_div(end - begin, LINE), b.count, vectors);
      panel_product(update_.shrunk + rank, entry_.rank, tile_.count, b, 0, panels, out, out_stride);
    }
  }

  // Once the base product and the shrink are done.
  void finish(int64_t begin, int64_t end) const {
    constexpr int64_t PIECE = 4 * LINE;
    alignas(64) float sums[TILE_TOKENS][PIECE];
    if (update_.expanded) add(begin, end, update_.expanded + begin, update_.padded_width());
    for (int64_t from = begin; from < end; from += PIECE) {
      const int64_t to = std::min(end, from + PIECE);
      if (entry_.rank && !update_.expanded) {
        for (int64_t token = 0; token < tile_.count; token++) prefetch(output(token) + from, (to - from) * sizeof(float));
        expand(from, to, sums[0], PIECE);
        add(from, to, sums[0], PIECE);
      }
      if (entry_.dense) {
        project(entry_.dense, from, to, 1, sums[0], PIECE);
        add(from, to, sums[0], PIECE);
      }
    }
    if (const int64_t gain = entry_.gain) {
      revise(begin, end, [&](Vec y, int64_t, int64_t column) { return y + y * adapter_.values(gain, column); });
    }
    if (const int64_t shift = entry_.shift) {
      revise(begin, end, [&](Vec y, int64_t, int64_t column) { return y + adapter_.values(shift, column); });
    }
  }

 private:
  float* output(int64_t token) const { return call_.y.row(tile_.first + token) + update_.column; }

  // out[tokens, end - begin] = scale * x · (vectors [begin, end) of the matrix at `address`)^T
  void project(int64_t address, int64_t begin, int64_t end, float scale, float* out, int64_t out_stride) const {
    const int64_t length = ceil_div(call_.x.width, LINE);
    for (int64_t at = begin; at < end; at += VECTOR_GROUP) {
      const int64_t count = std::min(VECTOR_GROUP, end - at);
      const T* vectors[VECTOR_GROUP];
      adapter_.runs(address + at * length, length, length, count, vectors);
      dot_product(call_.x.row(tile_.first), call_.x.stride, tile_.count, call_.x.width, vectors, count, scale,
                  out + at - begin, out_stride);
    }
  }

  // Replaces each vector y of the output by change(y, token, column).
  template <class Change>
  void revise(int64_t begin, int64_t end, Change change) const {
    for (int64_t token = 0; token < tile_.count; token++) {
      float* y = output(token);
      int64_t c = begin;
      for (; c + LANES <= end; c += LANES) store(y + c, change(load(y + c), token, c));
      if (c < end) store_some(y + c, change(load_some(y + c, end - c), token, c), end - c);
    }
  }

  void add(int64_t begin, int64_t end, const float* values, int64_t stride) const {
    revise(begin, end, [=](Vec y, int64_t token, int64_t column) { return y + load(values + token * stride + column - begin); });
  }

  const LinearCall& call_;
  const Update& update_;
  const Tile& tile_;
  const Entry& entry_;
  const Adapter<T> adapter_;
};
