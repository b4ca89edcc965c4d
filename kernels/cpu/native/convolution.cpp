// LFM2's short convolution. Its state is paged like keys and values: see interface.py.
#include "adapter.h"

namespace {

float* kept_input(const ConvCall& call, int row, int64_t position) {
  const int64_t page = call.page_table[row * call.row_pages + position / PAGE_TOKENS];
  return call.state + (page * call.kept + position % PAGE_TOKENS % call.kept) * call.y.width;
}

INLINE Vec gated_input(const ConvCall& call, int64_t token, int64_t c) {
  const int64_t width = call.y.width;
  return load_some(call.bcx.row(token) + c, width - c) * load_some(call.bcx.row(token) + 2 * width + c, width - c);
}

template <class T>
void convolve(const ConvCall& call, int64_t token) {
  const int64_t width = call.y.width, position = call.positions[token];
  const int row = call.rows[token], slot = call.segments.slots[token];
  const Entry& entry = call.segments.entry(slot, call.part);
  const Adapter<T> adapter(call.segments, slot);
  const int64_t reach = std::min(call.taps - 1, position);
  const float* earlier[PAGE_TOKENS + 1];  // or null for a token of this step
  for (int64_t back = 0; back <= reach; back++) {
    earlier[back] = back <= token && call.rows[token - back] == row ? nullptr : kept_input(call, row, position - back);
  }
  for (int64_t c = 0; c < width; c += LANES) {
    Vec sum = call.bias ? load_some(call.bias + c, width - c) : Vec{};
    if (entry.shift) sum += adapter.values(entry.shift, c);
    for (int64_t back = 0; back <= reach; back++) {
      const int64_t tap = call.taps - 1 - back;
      Vec weight = load_some(call.weight + tap * width + c, width - c);
      if (entry.dense) weight += adapter.values(entry.dense + tap * ceil_div(width, LINE), c);
      add_product(sum, weight, earlier[back] ? load_some(earlier[back] + c, width - c) : gated_input(call, token - back, c));
    }
    store_some(call.y.row(token) + c, sum * load_some(call.bcx.row(token) + width + c, width - c), width - c);
  }
}

}  // namespace

EXPORT void short_conv(const ConvCall* call) {
  const int64_t tokens = *call->segments.token_count, width = call->y.width;
  with_dtype(call->segments.dtype, [&]<class T>(T) {
    for_each_token(tokens, [&](int64_t token) { convolve<T>(*call, token); });
  });
  for_each_token(tokens, [&](int64_t token) {
    const int row = call->rows[token], position = call->positions[token];
    const int64_t successor = token + call->kept;  // which would take the same place
    if (position % PAGE_TOKENS + call->kept < PAGE_TOKENS && successor < tokens && call->rows[successor] == row) return;
    float* to = kept_input(*call, row, position);
    for (int64_t c = 0; c < width; c += LANES) store_some(to + c, gated_input(*call, token, c), width - c);
  });
}
