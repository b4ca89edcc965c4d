// The activation functions, plain and gated.
#include "arguments.h"
#include "threads.h"
#include "vector_math.h"

namespace {

// (1 + tanh(u)) / 2 is written as the sigmoid of 2u.
INLINE Vec gelu_tanh(Vec x) {
  constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.59576912f;
  constexpr float CUBIC = 0.044715f;
  return x / (1 + exp(-TWICE_ROOT_OF_2_OVER_PI * (x + CUBIC * x * x * x)));
}

// erfc is Abramowitz and Stegun's 7.1.26, whose error is below float32's rounding of 1.
INLINE Vec gelu(Vec x) {
  constexpr float ROOT_OF_HALF = 0.707106781f;
  constexpr float P = 0.3275911f;
  constexpr float COEFFICIENTS[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};

  const Vec z = larger(x, -x) * ROOT_OF_HALF;
  const Vec t = 1 / (1 + P * z);
  const Vec tail = 0.5f * polynomial(t, COEFFICIENTS) * t * exp(-z * z);
  const Vec probability_below = x < 0 ? tail : 1 - tail;
  return x * probability_below;
}

// y = FUNCTION(x). If GATED, that is multiplied by the call's multiplier.
template <Vec FUNCTION(Vec), bool GATED>
void apply(const ActivationCall& call) {
  const int64_t width = call.y.width;
  for_each_token(*call.token_count, [&](int64_t token) {
    const float* x = row_of(call.x, token);
    const float* multiplier = row_of(call.multiplier, token);
    float* y = row_of(call.y, token);
    for (int64_t c = 0; c < width; c += LANES) {
      const int64_t rest = width - c;
      Vec out = FUNCTION(load_some(x + c, rest));
      if constexpr (GATED) {
        out *= load_some(multiplier + c, rest);
      }
      store_some(y + c, out, rest);
    }
  });
}

template <bool GATED>
void apply_chosen(const ActivationCall& call) {
  switch (call.activation) {
    case SILU:
      return apply<silu, GATED>(call);
    case GELU:
      return apply<gelu, GATED>(call);
    case GELU_TANH:
      return apply<gelu_tanh, GATED>(call);
    case SIGMOID:
      return apply<sigmoid, GATED>(call);
  }
}

}  // namespace

void activate(const ActivationCall* call) {
  if (call->multiplier.data) {
    apply_chosen</*GATED=*/true>(*call);
  } else {
    apply_chosen</*GATED=*/false>(*call);
  }
}
