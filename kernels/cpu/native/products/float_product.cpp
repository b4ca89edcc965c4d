#include "float_product.h"

#include <numeric>

#include "../threads.h"
#include "packed_weight.h"

#if defined(__AVX2__)
#include "pairs.h"
#endif

namespace {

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

// Returns x as the packed matrix reads it. The result lasts until this thread's next call.
Matrix base_input(const LinearCall& call) {
#if defined(__AVX2__)
  if (call.dtype == PAIRS) {
    return rounded_pairs(call);
  }
#endif
  const Scaling& scaling = call.scaling;
  if (!scaling.order && !scaling.offsets) {
    return call.x;
  }
  static thread_local Scratch<float> scratch;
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
#if defined(__AVX2__)
  } else if (call.dtype == PAIRS) {
    multiply(pair_weight(call, adapters));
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
