#include "base_product.h"

#include <numeric>
#include <type_traits>

#include "threads.h"

namespace {

template <class T>
struct PackedWeight {
  const T* data;
  int64_t inputs;
  Stream adapters;
  static constexpr int64_t stride = std::is_same_v<T, Nibbles> ? PANEL / 2 : PANEL;

  static constexpr int64_t spans() { return 1; }
  int64_t length(int64_t) const { return inputs; }
  const T* at(int64_t, int64_t panel) const { return data + panel * inputs * stride; }

  // One pass reads just ahead of itself. Several passes fetch the next panels between them.
  Lookahead lookahead(int64_t panel, int64_t panels, int64_t passes) const {
    constexpr int64_t PAIR_BYTES = 2 * stride * sizeof(T);
    const Stream next = passes == 1 ? Stream{(const char*)at(0, panel) + 1024, PAIR_BYTES}
                                    : Stream{(const char*)at(0, panel + panels), ceil_div(PAIR_BYTES, passes)};
    return {next, adapters, inputs * stride * (int64_t)sizeof(T)};
  }
};

template <class T>
struct QuantizedWeight : PackedWeight<T> {
  const float *scales, *zeros;
  int64_t group, groups;

  Lookahead lookahead(int64_t panel, int64_t panels, int64_t passes) const {
    prefetch(scales + (panel + panels) * groups * PANEL, panels * groups * PANEL * sizeof(float));
    return PackedWeight<T>::lookahead(panel, panels, passes);
  }
  int64_t spans() const { return groups; }
  int64_t length(int64_t span) const { return std::min(group, this->inputs - span * group); }
  const T* at(int64_t span, int64_t panel) const { return PackedWeight<T>::at(0, panel) + span * group * this->stride; }
};

}  // namespace

Matrix base_input(const LinearCall& call) {
  const Scaling& scaling = call.scaling;
  if (!scaling.order && !scaling.zeros) return call.x;
  static Scratch<float> scratch;
  const int64_t tokens = *call.segments.token_count, groups = ceil_div(scaling.columns, scaling.group);
  const int64_t stride = (ceil_div(scaling.columns + groups, PANEL) | 1) * PANEL;
  const Matrix x{scratch.get(tokens * stride), stride, scaling.columns};
  for_each_token(tokens, [&](int64_t token) {
    const float* from = call.x.row(token);
    float* to = x.row(token);
    if (!scaling.order) std::copy_n(from, x.width, to);
    else for (int64_t k = 0; k < x.width; k++) to[k] = scaling.order[k] < 0 ? 0 : from[scaling.order[k]];
    for (int64_t g = 0; scaling.zeros && g < groups; g++) {
      to[x.width + g] = -std::reduce(to + g * scaling.group, to + std::min(x.width, (g + 1) * scaling.group));
    }
  });
  return x;
}

void multiply_base(const LinearCall& call, const Matrix& x, int64_t row, int64_t rows, int64_t panel, int64_t most,
                   Stream adapters) {
  const int64_t panels = std::min(most, ceil_div(call.y.width, PANEL) - panel), column = panel * PANEL;
  const auto packed = [&]<class T>(T) { return PackedWeight<T>{static_cast<const T*>(call.weight), x.width, adapters}; };
  const auto multiply = [&](const auto& weight) {
    panel_product(x.row(row), x.stride, rows, weight, panel, panels, call.y.row(row) + column, call.y.stride);
  };
  const auto multiply_quantized = [&]<class T>(T type) {
    const Scaling& scaling = call.scaling;
    multiply(QuantizedWeight<T>{packed(type), scaling.scales, scaling.zeros, scaling.group, ceil_div(x.width, scaling.group)});
  };
  if (call.dtype == INT8) multiply_quantized(int8_t{});
  else if (call.dtype == INT4) multiply_quantized(Nibbles{});
  else if (call.dtype == FP8) multiply_quantized(Fp8{});
  else with_dtype(call.dtype, [&](auto type) { multiply(packed(type)); });

  if (!call.bias) return;
  for (int64_t r = row; r < row + rows; r++) {
    for (int64_t c = column; c < std::min(call.y.width, column + panels * PANEL); c++) call.y.row(r)[c] += call.bias[c];
  }
}
