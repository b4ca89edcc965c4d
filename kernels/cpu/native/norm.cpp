// The RMS norm and the layer norm, with the addition to the residual that comes before them.
#include "adapter.h"
#include "threads.h"

namespace {

struct Moments {
  Vec sums{};
  Vec squares{};
};

// Adds `update`, unless it is null, to `residual` in place.
INLINE Moments add_and_measure(float* residual, const float* update, int64_t width) {
  Moments moments;
  for (int64_t c = 0; c < width; c += LANES) {
    const int64_t rest = width - c;
    Vec x = load_some(residual + c, rest);
    if (update) {
      x += load_some(update + c, rest);
    }
    store_some(residual + c, x, rest);
    moments.sums += x;
    moments.squares += x * x;
  }
  return moments;
}

// Writes x - mean to `centred`, and returns the sums of its squares.
INLINE Vec centre(const float* x, float mean, float* centred, int64_t width) {
  Vec squares{};
  for (int64_t c = 0; c < width; c += LANES) {
    const int64_t rest = width - c;
    store_some(centred + c, load_some(x + c, rest) - mean, rest);
    const Vec values = load_some(centred + c, rest);  // Loading again zeroes the lanes past the end.
    squares += values * values;
  }
  return squares;
}

// y = x * scale * weight + bias, with the token's adapter's changes. T is the type of the pool's values.
template <class T>
INLINE void apply_weights(const NormCall& call, int64_t token, const float* x, float scale, float* y) {
  const int64_t width = call.width;
  const int slot = call.segments.slots[token];
  const Entry entry = call.module == NO_MODULE ? Entry{} : entry_of(call.segments.pool, slot, call.module);
  const Adapter<T> adapter(call.segments.pool, slot);
  for (int64_t c = 0; c < width; c += LANES) {
    const int64_t rest = width - c;
    Vec weight = load_some(call.weight + c, rest);
    if (entry.dense) {
      weight += adapter.values(entry.dense, c);
    }
    Vec out = load_some(x + c, rest) * scale * weight;
    if (call.bias) {
      out += load_some(call.bias + c, rest);
    }
    if (entry.shift) {
      out += adapter.values(entry.shift, c);
    }
    store_some(y + c, out, rest);
  }
}

// Normalises the run of one token that starts at `column`.
template <class T>
void normalise(const NormCall& call, int64_t token, int64_t column) {
  const int64_t width = call.width;
  float* residual = row_of(call.residual, token) + column;
  float* y = row_of(call.y, token) + column;
  const Moments moments = add_and_measure(residual, row_of(call.update, token), width);

  const float* x = residual;
  Vec squares = moments.squares;
  if (call.bias) {
    // A layer norm takes a second pass, because the mean may be far larger than the spread.
    const float mean = sum_lanes(moments.sums) / width;
    squares = centre(residual, mean, y, width);
    x = y;
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + (float)call.eps);
  apply_weights<T>(call, token, x, scale, y);
}

}  // namespace

void add_norm(const NormCall* call) {
  with_float_type(call->segments.pool.dtype, [&]<class T>(T) {
    for_each_token(*call->segments.token_count, [&](int64_t token) {
      for (int64_t column = 0; column < call->y.width; column += call->width) {
        normalise<T>(*call, token, column);
      }
    });
  });
}
