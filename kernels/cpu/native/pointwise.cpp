// The norms and the activations.
#include "adapter.h"

namespace {

template <class T>
void normalise(const NormCall& call, int64_t token, int64_t column) {
  const int64_t width = call.width;
  float *residual = call.residual.row(token) + column, *y = call.y.row(token) + column;
  Vec sums{}, squares{};
  for (int64_t c = 0; c < width; c += LANES) {
    Vec x = load_some(residual + c, width - c);
    if (call.update.data) x += load_some(call.update.row(token) + c, width - c);
    store_some(residual + c, x, width - c);
    sums += x, squares += x * x;
  }
  const float mean = call.bias ? sum_lanes(sums) / width : 0;
  if (call.bias) {  // A second pass, because the mean may be far larger than the spread.
    squares = Vec{};
    for (int64_t c = 0; c < width; c += LANES) {
      store_some(y + c, load_some(residual + c, width - c) - mean, width - c);
      const Vec centred = load_some(y + c, width - c);
      squares += centred * centred;
    }
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + (float)call.eps), *centred = call.bias ? y : residual;
  const int slot = call.segments.slots[token];
  const Entry& entry = call.segments.entry(slot, call.part);
  const Adapter<T> adapter(call.segments, slot);
  for (int64_t c = 0; c < width; c += LANES) {
    Vec weight = load_some(call.weight + c, width - c);
    if (entry.dense) weight += adapter.values(entry.dense, c);
    Vec out = load_some(centred + c, width - c) * scale * weight;
    if (call.bias) out += load_some(call.bias + c, width - c);
    if (entry.shift) out += adapter.values(entry.shift, c);
    store_some(y + c, out, width - c);
  }
}

INLINE Vec silu(Vec x) { return x / (1 + exp(-x)); }

INLINE Vec gelu_tanh(Vec x) { return x / (1 + exp(-1.59576912f * (x + 0.044715f * x * x * x))); }

// erfc by Abramowitz and Stegun's 7.1.26, whose error is below float32's rounding of 1.
INLINE Vec gelu(Vec x) {
  const Vec z = larger(x, -x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

template <Vec FUNCTION(Vec), bool GATED>
void apply(const ActivationCall& call) {
  const int64_t width = call.y.width;
  for_each_token(*call.token_count, [&](int64_t token) {
    const float* x = call.x.row(token);
    for (int64_t c = 0; c < width; c += LANES) {
      Vec out = FUNCTION(load_some(x + c, width - c));
      if constexpr (GATED) out *= load_some(x + width + c, width - c);
      store_some(call.y.row(token) + c, out, width - c);
    }
  });
}

template <bool GATED>
void apply_chosen(const ActivationCall& call) {
  switch (call.activation) {
    case SILU: return apply<silu, GATED>(call);
    case GELU: return apply<gelu, GATED>(call);
    case GELU_TANH: return apply<gelu_tanh, GATED>(call);
  }
}

}  // namespace

EXPORT void add_norm(const NormCall* call) {
  with_dtype(call->segments.dtype, [&]<class T>(T) {
    for_each_token(*call->segments.token_count, [&](int64_t token) {
      for (int64_t column = 0; column < call->y.width; column += call->width) normalise<T>(*call, token, column);
    });
  });
}

EXPORT void gated_activation(const ActivationCall* call) { apply_chosen<true>(*call); }

EXPORT void activate(const ActivationCall* call) { apply_chosen<false>(*call); }
