#include "float_product.h"

#include <numeric>
#include <type_traits>

#include "../threads.h"

namespace {

// A matrix of floats, as a right-hand side of panel_product.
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
    constexpr int64_t TERM_BYTES = stride * sizeof(T);
    constexpr int64_t LEAD_BYTES = 1024;
    Stream weights;
    if (passes == 1) {
      weights = {.at = (const char*)at(0, panel) + LEAD_BYTES, .step = 2 * TERM_BYTES};
    } else {
      weights = {.at = (const char*)at(0, panel + panels), .step = ceil_div(2 * TERM_BYTES, passes)};
    }
    return {.weights = weights, .adapters = adapters, .panel_bytes = inputs * TERM_BYTES};
  }
};

// A quantized matrix, whose spans are the groups of columns that share a scale.
template <class T>
struct QuantizedWeight : PackedWeight<T> {
  const float* scales;
  const float* offsets;
  int64_t group;
  int64_t groups;

  int64_t spans() const { return groups; }
  int64_t length(int64_t span) const { return std::min(group, this->inputs - span * group); }
  const T* at(int64_t span, int64_t panel) const { return PackedWeight<T>::at(0, panel) + span * group * this->stride; }

  Lookahead lookahead(int64_t panel, int64_t panels, int64_t passes) const {
    const float* next_scales = scales + (panel + panels) * groups * PANEL;
    prefetch(next_scales, panels * groups * PANEL * sizeof(float));
    return PackedWeight<T>::lookahead(panel, panels, passes);
  }
};

struct TableWeight : QuantizedWeight<Nibbles> {
  const float* table;
};

#if defined(__AVX512BF16__)
struct PairWeight : PackedWeight<BFloatPair> {
  static constexpr auto add = add_pair_product;
};
#endif

// Rounds x to bfloat16. Each float of the result has the bits of a pair.
Matrix rounded_pairs(const LinearCall& call) {
  static Scratch<BFloat> scratch;
  const int64_t tokens = *call.segments.token_count;
  const int64_t width = call.x.width;
  const int64_t pairs = ceil_div(width, 2);
  const int64_t stride = odd_stride(pairs);
  BFloat* rounded = scratch.get(2 * tokens * stride);
  for_each_token(tokens, [&](int64_t token) {
    const float* from = row_of(call.x, token);
    BFloat* to = rounded + 2 * token * stride;
    to[2 * pairs - 1] = {};  // An odd width leaves half a pair.
    for (int64_t column = 0; column < width; column++) {
      narrow(from[column], to + column);
    }
  });
  return {.data = reinterpret_cast<float*>(rounded), .stride = stride, .width = pairs};
}

// Copies one token's inputs into the order of the packed matrix's columns.
void order_inputs(const Scaling& scaling, const float* from, float* to) {
  const int64_t columns = scaling.columns;
  if (!scaling.order) {
    std::copy_n(from, columns, to);
    return;
  }
  for (int64_t column = 0; column < columns; column++) {
    const int32_t source = scaling.order[column];
    to[column] = source < 0 ? 0 : from[source];
  }
}

// Writes the sum of each group after one token's inputs. The offsets are multiplied by these.
void append_group_sums(const Scaling& scaling, int64_t groups, float* inputs) {
  for (int64_t group = 0; group < groups; group++) {
    const int64_t begin = group * scaling.group;
    const int64_t end = std::min(scaling.columns, begin + scaling.group);
    inputs[scaling.columns + group] = std::reduce(inputs + begin, inputs + end);
  }
}

// The block of the output that one task computes.
struct OutputBlock {
  int64_t first_row;
  int64_t rows;
  int64_t first_panel;
  int64_t panels;
};

void add_bias(const LinearCall& call, const OutputBlock& block) {
  const int64_t begin = block.first_panel * PANEL;
  const int64_t end = std::min(call.y.width, begin + block.panels * PANEL);
  for (int64_t row = block.first_row; row < block.first_row + block.rows; row++) {
    float* y = row_of(call.y, row);
    for (int64_t column = begin; column < end; column++) {
      y[column] += call.bias[column];
    }
  }
}

// Returns x as the packed matrix reads it. The result lasts until the next call.
Matrix base_input(const LinearCall& call) {
  if (call.dtype == BFLOAT16_PAIRS) {
    return rounded_pairs(call);
  }
  const Scaling& scaling = call.scaling;
  if (!scaling.order && !scaling.offsets) {
    return call.x;
  }
  static Scratch<float> scratch;
  const int64_t tokens = *call.segments.token_count;
  const int64_t groups = ceil_div(scaling.columns, scaling.group);
  const int64_t stride = odd_stride(scaling.columns + groups);
  const Matrix x{.data = scratch.get(tokens * stride), .stride = stride, .width = scaling.columns};
  for_each_token(tokens, [&](int64_t token) {
    order_inputs(scaling, row_of(call.x, token), row_of(x, token));
    if (scaling.offsets) {
      append_group_sums(scaling, groups, row_of(x, token));
    }
  });
  return x;
}

void multiply_base(const LinearCall& call, const Matrix& x, const OutputBlock& block, Stream adapters) {
  const auto multiply = [&](const auto& weight) {
    const float* in = row_of(x, block.first_row);
    float* out = row_of(call.y, block.first_row) + block.first_panel * PANEL;
    panel_product(in, x.stride, block.rows, weight, block.first_panel, block.panels, out, call.y.stride);
  };
  const auto packed = [&]<class T>(T) {
    return PackedWeight<T>{.data = static_cast<const T*>(call.weight), .inputs = x.width, .adapters = adapters};
  };
  const auto quantized = [&]<class T>(T type) {
    const Scaling& scaling = call.scaling;
    const int64_t groups = ceil_div(x.width, scaling.group);
    return QuantizedWeight<T>{packed(type), scaling.scales, scaling.offsets, scaling.group, groups};
  };

  if (call.dtype == INT8 || call.dtype == INT6 || call.dtype == INT5) {
    multiply(quantized(int8_t{}));
  } else if (call.dtype == INT4) {
    multiply(quantized(Nibbles{}));
  } else if (call.dtype == TABLE4) {
    multiply(TableWeight{quantized(Nibbles{}), call.scaling.table});
  } else if (call.dtype == FP8) {
    multiply(quantized(Fp8{}));
#if defined(__AVX512BF16__)
  } else if (call.dtype == BFLOAT16_PAIRS) {
    multiply(PairWeight{packed(BFloatPair{})});
#endif
  } else {
    with_float_type(call.dtype, [&](auto type) { multiply(packed(type)); });
  }
  if (call.bias) {
    add_bias(call, block);
  }
}

}  // namespace

FloatProduct::FloatProduct(const LinearCall& call)
    : call_(call), x_(base_input(call)), tokens_(*call.segments.token_count), panels_(ceil_div(call.y.width, PANEL)) {
  constexpr int64_t INPUT_BYTES = 256 << 10;  // of activations in a block, to stay in the L2 cache
  constexpr int64_t LEAST_BLOCK_PASSES = 7;
  constexpr int64_t GROUP_PANELS = 4;

  const int64_t rows_in_cache = INPUT_BYTES / (int64_t)sizeof(float) / x_.width;
  const int64_t most_rows = std::max(LEAST_BLOCK_PASSES, rows_in_cache / MAX_ROWS) * MAX_ROWS;
  const int64_t fewest_blocks = ceil_div(tokens_, most_rows);
  block_rows_ = round_up(ceil_div(tokens_, fewest_blocks), MAX_ROWS);
  blocks_ = ceil_div(tokens_, block_rows_);
  group_panels_ = leaves_memory_idle() ? panels_for(ceil_div(tokens_, passes())) : GROUP_PANELS;
  groups_ = ceil_div(panels_, group_panels_);
}

void FloatProduct::run(int64_t task, Memory to_fetch) const {
  const int64_t first_row = task / groups_ * block_rows_;
  const int64_t first_panel = task % groups_ * group_panels_;
  const OutputBlock block{
      .first_row = first_row,
      .rows = std::min(block_rows_, tokens_ - first_row),
      .first_panel = first_panel,
      .panels = std::min(group_panels_, panels_ - first_panel),
  };
  const int64_t bytes_for_two_terms = ceil_div(2 * to_fetch.bytes, passes() * x_.width);
  multiply_base(call_, x_, block, {.at = to_fetch.start, .step = std::min(CACHE_LINE, bytes_for_two_terms)});
}
