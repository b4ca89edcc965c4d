// LFM2's short convolution, C * conv(B * x). Its state is paged like keys and values: see interface.py.
#include "adapter.h"
#include "threads.h"

namespace {

// The thirds of a token in `bcx`.
enum Third { B, C, X };

INLINE Vec load_third(const ConvolutionCall& call, int64_t token, Third third, int64_t channel) {
  const int64_t channels = call.y.width;
  return load_some(row_of(call.bcx, token) + third * channels + channel, channels - channel);
}

INLINE Vec gated_input(const ConvolutionCall& call, int64_t token, int64_t channel) {
  return load_third(call, token, B, channel) * load_third(call, token, X, channel);
}

// Where the state keeps B * x for a position of a row.
float* kept_input(const ConvolutionCall& call, int row, int64_t position) {
  const int64_t page = call.page_table[row * call.row_pages + position / PAGE_TOKENS];
  const int64_t place = position % PAGE_TOKENS % call.kept;
  return call.state + page * call.page_stride + place * call.y.width;
}

// T is the type of the pool's values.
template <class T>
void convolve(const ConvolutionCall& call, int64_t token) {
  const int64_t channels = call.y.width;
  const int64_t position = call.positions[token];
  const int row = call.rows[token];
  const int slot = call.segments.slots[token];
  const Entry& entry = entry_of(call.segments.pool, slot, call.module);
  const Adapter<T> adapter(call.segments.pool, slot);

  const int64_t reach = std::min(call.conv_width - 1, position);
  const float* kept[PAGE_TOKENS + 1];  // by distance back, and null for a token of this step
  for (int64_t back = 0; back <= reach; back++) {
    const bool in_step = back <= token && call.rows[token - back] == row;
    kept[back] = in_step ? nullptr : kept_input(call, row, position - back);
  }

  for (int64_t c = 0; c < channels; c += LANES) {
    const int64_t rest = channels - c;
    Vec sum = call.bias ? load_some(call.bias + c, rest) : Vec{};
    if (entry.shift) {
      sum += adapter.values(entry.shift, c);
    }
    for (int64_t back = 0; back <= reach; back++) {
      const int64_t weight_row = call.conv_width - 1 - back;
      Vec weight = load_some(call.weight + weight_row * channels + c, rest);
      if (entry.dense) {
        weight += adapter.values(entry.dense + weight_row * ceil_div(channels, LINE), c);
      }
      const Vec input = kept[back] ? load_some(kept[back] + c, rest) : gated_input(call, token - back, c);
      add_product(sum, weight, input);
    }
    store_some(row_of(call.y, token) + c, sum * load_third(call, token, C, c), rest);
  }
}

// Whether a later token of this step takes the same place in the state.
bool is_superseded(const ConvolutionCall& call, int64_t token, int64_t tokens) {
  const int64_t successor = token + call.kept;
  if (successor >= tokens || call.rows[successor] != call.rows[token]) {
    return false;
  }
  return call.positions[token] % PAGE_TOKENS + call.kept < PAGE_TOKENS;
}

void keep_input(const ConvolutionCall& call, int64_t token) {
  const int64_t channels = call.y.width;
  float* to = kept_input(call, call.rows[token], call.positions[token]);
  for (int64_t c = 0; c < channels; c += LANES) {
    store_some(to + c, gated_input(call, token, c), channels - c);
  }
}

}  // namespace

void short_conv(const ConvolutionCall* call) {
  const int64_t tokens = *call->segments.token_count;
  with_float_type(call->segments.pool.dtype,
                  [&]<class T>(T) { for_each_token(tokens, [&](int64_t token) { convolve<T>(*call, token); }); });
  for_each_token(tokens, [&](int64_t token) {
    if (!is_superseded(*call, token, tokens)) {
      keep_input(*call, token);
    }
  });
}
