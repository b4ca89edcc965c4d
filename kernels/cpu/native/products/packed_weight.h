// The base model's matrices in panels, as right-hand sides of panel_product. panels.py describes their layout.
#pragma once

#include <type_traits>

#include "panel_product.h"

// One pass reads just ahead of itself. Several passes fetch the next panels between them.
inline Stream weights_ahead(const void* panel, const void* next_panel, int64_t term_bytes, int64_t passes) {
  constexpr int64_t LEAD_BYTES = 1024;
  if (passes == 1) {
    return {.at = (const char*)panel + LEAD_BYTES, .step = 2 * term_bytes};
  }
  return {.at = (const char*)next_panel, .step = ceil_div(2 * term_bytes, passes)};
}

// A matrix of floats.
template <class T>
struct PackedWeight {
  const T* data;
  int64_t inputs;
  Stream adapters;

  static constexpr int64_t stride = std::is_same_v<T, Nibbles> ? PANEL / 2 : PANEL;

  static constexpr int64_t spans() { return 1; }
  int64_t length(int64_t) const { return inputs; }
  const T* at(int64_t, int64_t panel) const { return data + panel * inputs * stride; }

  Lookahead lookahead(int64_t panel, int64_t panels, int64_t passes) const {
    constexpr int64_t TERM_BYTES = stride * sizeof(T);
    const Stream weights = weights_ahead(at(0, panel), at(0, panel + panels), TERM_BYTES, passes);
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
