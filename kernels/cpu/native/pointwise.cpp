// The norm and the activation.
#include "adapter.h"

namespace {

template <class Body>
void for_each_token(int64_t tokens, const Body& body) {
  constexpr int64_t TASK_TOKENS = 8;
  parallel_for(ceil_div(tokens, TASK_TOKENS), [&](int64_t task) {
    for (int64_t token = task * TASK_TOKENS; token < std::min(tokens, (task + 1) * TASK_TOKENS); token++) body(token);
  });
}

}  // namespace

EXPORT void add_rms_norm(const NormCall* call) {
  const Segments& segments = call->segments;
  const int64_t width = call->y.width;
  for_each_token(*segments.token_count, [&](int64_t token) {
    float *residual = call->residual.row(token), *y = call->y.row(token);
    Vec squares{};
    for (int64_t c = 0; c < width; c += LANES) {
      Vec x = load_some(residual + c, width - c);
      if (call->update.data) x += load_some(call->update.row(token) + c, width - c);
      store_some(residual + c, x, width - c);
      squares += x * x;
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + (float)call->eps);
    const int slot = segments.slots[token], change = slot ? segments.entry(slot, call->part).dense : 0;
    with_dtype(segments.dtype, [&]<class T>(T) {
      const Adapter<T> adapter(segments, slot);
      for (int64_t c = 0; c < width; c += LANES) {
        Vec weight = load_some(call->weight + c, width - c);
        if (change) weight += adapter.values(change, c);
        store_some(y + c, load_some(residual + c, width - c) * scale * weight, width - c);
      }
    });
  });
}

EXPORT void swiglu(const SwigluCall* call) {
  const int64_t width = call->y.width;
  for_each_token(*call->token_count, [&](int64_t token) {
    const float* gate_up = call->gate_up.row(token);
    float* y = call->y.row(token);
    for (int64_t c = 0; c < width; c += LANES) {
      const Vec gate = load_some(gate_up + c, width - c), up = load_some(gate_up + width + c, width - c);
      store_some(y + c, gate / (1 + exp(-gate)) * up, width - c);
    }
  });
}
